package proto

// A monitor without virtio-serial carries the streams over vsock, on which the
// guest listens.
const (
	// VsockVariable is set to 1 on the kernel's command line to say so. The
	// kernel passes it to init in the environment.
	VsockVariable = "SNAPD_VSOCK"

	// VsockPort is the port of stream 0, and those of the others follow. Only
	// root can bind them.
	VsockPort = 512
)
