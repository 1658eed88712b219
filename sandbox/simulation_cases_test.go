package sandbox

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// These scenarios use the hosts A and B, and the sandbox "one". The simulation's own checks
// judge them.

func simCase(t *testing.T, scenario func(s *simulation, a, b *simHost)) {
	root := simTempDir(t)
	simWarmUp(t, root)
	for _, wholeFiles := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			simulate(t, 0, root, func(s *simulation) {
				s.tracef("whole files: %t", wholeFiles)
				s.addHost("A", wholeFiles)
				s.addHost("B", wholeFiles)
				time.Sleep(time.Millisecond)
				scenario(s, s.hosts[0], s.hosts[1])
			})
		})
	}
}

// do makes a call that must succeed.
func (s *simulation) do(h *simHost, verb simVerb) { s.must(s.call(s.dice, h, verb, "one")) }

// awaitInstant returns before any request can follow the one that makes ready true.
func (s *simulation) awaitInstant(ready func(*simHistory) bool) {
	for deadline, done := time.Now().Add(2*simLease), false; !done; {
		time.Sleep(500 * time.Microsecond)
		s.withHistory("one", func(h *simHistory) { done = ready(h) })
		if time.Now().After(deadline) {
			s.failf(brokeItself, "the scenario has taken another course")
			return
		}
	}
}

func simIsRunning(h *simHistory) bool { return h.record.State == model.Running }

// leasedBy reports whether a host was the last to write a workspace's head. It needs s.mu.
func (s *simulation) leasedBy(host *simHost, workspace string) bool {
	last := s.object(simHeads + workspace).last
	return last != nil && last.by.host == host
}

func (s *simulation) hasSnapshots(workspace string) bool {
	store := s.uncachedStore()
	defer store.Close()
	head, err := store.ReadHead(context.Background(), workspace)
	return err == nil && !head.Snapshots.IsZero()
}

func TestAFailedCreateLeavesASuccessorsSandboxAlone(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.calls.Go(func() {
			_, err := a.daemon.Load().manager.Load().Create(context.Background(), model.Spec{Name: "one", Image: simImage, Cold: true})
			if err == nil {
				s.failf(brokeItself, "the create has succeeded")
			}
		})
		s.awaitInstant(func(h *simHistory) bool { return s.leasedBy(a, h.record.WorkspaceName()) })
		a.beginOutage(2*simLease, 100, simHung)
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		s.do(b, simWriteLine)
		s.awaitCalls()
	})
}

// replaceNamesake has B remove a sandbox while A is cut off. A's create of a new one then has
// the sandbox's lock when A learns of the removal.
func (s *simulation) replaceNamesake(a, b *simHost) {
	s.do(a, simCreate)
	a.beginOutage(simLease*3/2, 100, simHung)
	time.Sleep(simLease * 5 / 4)
	s.do(b, simRemove)
	s.do(a, simCreate)
}

func TestACreateEndsTheVMOfARemovedNamesake(t *testing.T) { simCase(t, (*simulation).replaceNamesake) }

func TestAnUploadDoesNotKeepTheDirectoryOfARemovedNamesake(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.replaceNamesake(a, b)
		s.killVM(a, a.vms.Machines()[0])
		s.awaitInstant(func(h *simHistory) bool { return h.record.State == model.Lost })
		time.Sleep(20 * time.Millisecond)
		a.beginOutage(simLease/2, 100, simRefused) // the upload is under way when the old directory is due
		time.Sleep(simLease)
	})
}

func TestJobsAreFrozenIfTheLeaseLapsesDuringAResume(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		s.do(a, simWriteLine)
		s.do(a, simPause)
		s.launch(0, a, simResume, "one")
		s.awaitInstant(simIsRunning)
		a.beginOutage(2*simLease, 100, simHung) // the removal of the pause snapshot waits for it
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		time.Sleep(simLease / 2)
	})
}

func TestJobsAreFrozenIfTheLeaseLapsesDuringAnAdoption(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		s.do(a, simWriteLine)
		time.Sleep(simLease / 4)
		s.launch(0, a, simPause, "one")
		s.awaitInstant(func(h *simHistory) bool {
			last := s.object(simHeads + h.record.VMWorkspace()).last
			return last != nil && time.Since(last.sent) < simLease/8
		})
		a.crash(simDaemonOnly, time.Millisecond) // which leaves the pause snapshot
		s.awaitInstant(func(h *simHistory) bool { return !h.vm.daemon.crashed() })
		a.beginOutage(2*simLease, 100, simHung)
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		time.Sleep(simLease / 2)
	})
}

func TestAStartNamesTheWorkspaceWithTheLastWrites(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		a.beginOutage(simLease*3/2, 100, simRefused)
		s.must(simRunJob(context.Background(), a.daemon.Load().manager.Load(), "one", simAppend(simWorkspaceFile, "last", false)))
		time.Sleep(simLease * 5 / 4)

		// B takes the workspace, and dies before the sandbox runs there. So no disk is left behind.
		s.launch(0, b, simStart, "one")
		s.awaitInstant(func(h *simHistory) bool { return s.leasedBy(b, h.record.WorkspaceName()) })
		b.crash(simWithVMs, simWhenHealed)
		time.Sleep(3 * simLease)
		result, err := a.daemon.Load().manager.Load().Start(context.Background(), "one")
		if err != nil || !strings.Contains(strings.Join(result.Notices, "\n"), "-recovered-") {
			s.failf(brokeSilence, "the start gave the notices %q and the error %v", result.Notices, err)
		}
	})
}

func TestAnOldJournalDoesNotTakeTheWorkspaceOfARunningSandbox(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		a.crash(simWithVMs, 3*simLease)
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		b.beginOutage(5*simLease/2, 100, simRefused) // A is back when B's leases have lapsed
		time.Sleep(4 * simLease)
		s.do(b, simPause)
	})
}

// A workspace's lease can lapse and be taken while the sandbox's is only late.
func TestASandboxThatHasLostItsWorkspaceIsStoppedAndStarted(t *testing.T) {
	simCase(t, func(s *simulation, a, _ *simHost) {
		s.do(a, simCreate)
		a.beginOutage(2*simLease, 100, simRefused)
		s.must(simRunJob(context.Background(), a.daemon.Load().manager.Load(), "one", simAppend(simWorkspaceFile, "last", false)))
		time.Sleep(simLease * 5 / 4)
		var workspace string
		s.withHistory("one", func(h *simHistory) { workspace = h.record.WorkspaceName() })
		w, err := s.hosts[1].daemon.Load().manager.Load().store.Open(context.Background(), workspace, volume.Options{})
		if err == nil {
			err = w.Close(context.Background())
		}
		s.must(err)
	})
}

func TestARecoveryWorkspaceIsFilledAfterASecondCrash(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		s.must(simRunJob(context.Background(), a.daemon.Load().manager.Load(), "one", simAppend(simWorkspaceFile, "last", false)))
		a.crash(simWithVMs, 2*simLease)
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		s.awaitInstant(func(*simHistory) bool {
			for key, head := range s.leased {
				if strings.Contains(key, "-recovered-") && len(head.earlier) > 0 {
					return true // the journal has moved to that workspace, which has been opened
				}
			}
			return false
		})
		a.crash(simWithVMs, time.Millisecond)
	})
}

func TestAHalfMadeRecoveredSandboxGoesWithItsSource(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		a.crash(simWithVMs, 2*simLease)
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		s.awaitInstant(func(*simHistory) bool { return len(s.histories) == 2 })
		a.crash(simWithVMs, simLease)
		s.do(b, simRemove)
	})
}

func TestAForkFailsIfItsSourceIsTakenOver(t *testing.T) {
	simCase(t, func(s *simulation, a, b *simHost) {
		s.do(a, simCreate)
		// With these times, the copy is complete before a renewal of the source's lease gets through.
		time.Sleep(850 * time.Millisecond)
		began := time.Now()
		s.launch(0, a, simFork, "one")
		s.awaitInstant(func(h *simHistory) bool { // the VM is stored, and not yet copied
			head := s.object(simHeads + h.record.VMWorkspace())
			isStored := head.expires.IsZero() || h.record.Served && h.vm.saved.beats != nil && s.hasSnapshots(h.record.VMWorkspace())
			return head.last != nil && head.last.sent.After(began) && isStored
		})
		a.beginOutage(2*simLease+100*time.Millisecond, 100, simHung)
		time.Sleep(simLease * 5 / 4)
		s.do(b, simStart)
		s.do(b, simPause)
		s.awaitCalls()
	})
}
