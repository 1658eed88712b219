package sandbox

import (
	"fmt"
	"strings"
	"testing"

	"wsfs/internal/guest/proto"
)

func TestALogAccountsForEveryJob(t *testing.T) {
	job := func(number int64, done bool, written int64) proto.ListedJob {
		return proto.ListedJob{Job: proto.Job{ID: fmt.Sprint("j", number), Done: done, StdoutBytes: written}, Number: number}
	}
	var position logPosition
	for _, look := range []struct {
		jobs []proto.ListedJob
		want string
	}{
		{[]proto.ListedJob{job(2, false, 5), job(6, true, 1)}, "1 dropped, j2 0-5, 3 dropped, j6 0-1"},
		{[]proto.ListedJob{job(2, false, 9), job(7, true, 2)}, "j2 5-9, j7 0-2"}, // j6 had been shown whole
		{[]proto.ListedJob{job(10, true, 3)}, "1 dropped, 2 dropped, j10 0-3"},   // j2 had not
		{[]proto.ListedJob{job(10, true, 3), job(0, true, 4)}, "j0 0-4"},         // an older agent has no numbers
	} {
		var got []string
		for _, part := range position.advance(look.jobs) {
			if part.droppedJobs > 0 {
				got = append(got, fmt.Sprint(part.droppedJobs, " dropped"))
			} else if part.from < part.to {
				got = append(got, fmt.Sprintf("%s %d-%d", part.job, part.from, part.to))
			}
		}
		if text := strings.Join(got, ", "); text != look.want {
			t.Errorf("got %q, want %q", text, look.want)
		}
	}
}
