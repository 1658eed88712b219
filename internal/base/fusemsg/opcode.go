package fusemsg

// Opcode is a kind of request.
type Opcode uint32

// The requests that some part of this project serves.
const (
	Lookup        Opcode = 1
	Forget        Opcode = 2
	GetAttr       Opcode = 3
	SetAttr       Opcode = 4
	Readlink      Opcode = 5
	Symlink       Opcode = 6
	Mknod         Opcode = 8
	Mkdir         Opcode = 9
	Unlink        Opcode = 10
	Rmdir         Opcode = 11
	Rename        Opcode = 12
	Link          Opcode = 13
	Open          Opcode = 14
	Read          Opcode = 15
	Write         Opcode = 16
	StatFs        Opcode = 17
	Release       Opcode = 18
	Fsync         Opcode = 20
	SetXattr      Opcode = 21
	GetXattr      Opcode = 22
	ListXattr     Opcode = 23
	RemoveXattr   Opcode = 24
	Flush         Opcode = 25
	Init          Opcode = 26
	OpenDir       Opcode = 27
	ReadDir       Opcode = 28
	ReleaseDir    Opcode = 29
	FsyncDir      Opcode = 30
	Create        Opcode = 35
	Interrupt     Opcode = 36
	Destroy       Opcode = 38
	Ioctl         Opcode = 39
	BatchForget   Opcode = 42
	Fallocate     Opcode = 43
	ReadDirPlus   Opcode = 44
	Rename2       Opcode = 45
	Lseek         Opcode = 46
	CopyFileRange Opcode = 47
	Syncfs        Opcode = 50
	Tmpfile       Opcode = 51
)

// IsForget reports whether op only tells the server that the kernel has dropped nodes.
func (op Opcode) IsForget() bool { return op == Forget || op == BatchForget }

// WantsReply reports whether the kernel waits for a reply to op.
func (op Opcode) WantsReply() bool { return !op.IsForget() && op != Interrupt }
