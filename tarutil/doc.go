// Package tarutil reads and writes tar archives of a directory tree under one policy. A [Reader]
// accepts everything that a [Writer] writes, and the entries that a Reader yields are safe to apply
// in order.
//
// An archive is a tar stream, plain or compressed. A member is one named item in it, and an [Entry]
// is a member after validation. A file's data is its bytes outside holes; limits and counts apply
// to data, never to holes. A symlink's target is kept as it is and never followed.
//
// [ArchiveDir] writes an ordinary directory as an archive, and [ExtractDir], [UpdateDir] and
// [UpdateDirWith] do the reverse. [Pack] and [Unpack] are the two halves of a copy like cp -R.
package tarutil
