// Package stress holds the seeded tests that cross every storage package: crashes
// and faults under a writer, and the collector racing everyone else.
//
// WSFS_RUNS sets how many seeds each test runs, and WSFS_SEED the first.
package stress
