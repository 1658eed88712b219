package keylock

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAWaitForAMutexLetsTheFakeClockAdvance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Mutex
		m.Lock()
		began := time.Now()
		time.AfterFunc(time.Hour, m.Unlock)
		m.Lock()
		if waited := time.Since(began); waited != time.Hour {
			t.Errorf("the second Lock returned after %v, and the first was held for an hour", waited)
		}
	})
}
