// Package repo has only tests, of the repository as a whole: which package
// may import which, and the links between its pages.
package repo
