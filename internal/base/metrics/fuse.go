package metrics

import "time"

// fuseOperations names the opcodes that a workspace serves. All others are counted under index 0,
// which is not an opcode.
var fuseOperations = [...]string{
	0: "other", 1: "lookup", 2: "forget", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink",
	8: "mknod", 9: "mkdir", 10: "unlink", 11: "rmdir", 12: "rename", 13: "link",
	15: "read", 16: "write", 17: "statfs", 18: "release", 20: "fsync",
	21: "setxattr", 22: "getxattr", 23: "listxattr", 24: "removexattr", 28: "readdir", 30: "fsyncdir",
	42: "batch_forget", 43: "fallocate", 44: "readdirplus", 45: "rename2", 46: "lseek", 47: "copy_file_range", 51: "tmpfile",
}

var fuseRequests [len(fuseOperations)]histogram

// FUSERequest records the time from a request's arrival to its reply. It takes
// any opcode, and neither locks nor allocates.
func FUSERequest(opcode uint32, took time.Duration) {
	if opcode >= uint32(len(fuseOperations)) || fuseOperations[opcode] == "" {
		opcode = 0
	}
	fuseRequests[opcode].observe(fuseBounds, took)
}
