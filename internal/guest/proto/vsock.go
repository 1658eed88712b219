package proto

// A monitor without virtio-serial carries the streams over vsock, with the guest listening.
const (
	// VsockVariable is set to 1 on the kernel's command line when vsock is in use. The kernel
	// passes it to init as an environment variable.
	VsockVariable = "SNAPD_VSOCK"

	// VsockPort is the port of stream 0. Stream N uses VsockPort + N. Only root can bind these
	// ports.
	VsockPort = 512
)
