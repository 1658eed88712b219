// Package deploy contains only tests. They cover the files in this directory, which run wsfs and
// snapd in a container, on Kubernetes and under systemd.
package deploy
