// Package deploy has only tests, of the files beside it that run wsfs and snapd
// in a container, on Kubernetes and under systemd.
package deploy
