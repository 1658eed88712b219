// Package thread runs code that changes the thread under it.
package thread

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Spare runs fn on a thread that ends afterwards, so fn may change it.
func Spare[T any](fn func() T) T {
	result := make(chan T)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread does not end, so keep it busy and use another.
			defer runtime.UnlockOSThread()
			result <- Spare(fn)
			return
		}
		result <- fn()
	}()
	return <-result
}
