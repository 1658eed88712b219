package agent

import "wsfs/internal/guest/proto"

// join makes the job wait for a reader, who starts at the end of the output in the state returned.
func (j *job) join(reader uint64) (proto.Job, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if _, repeated := j.joined[reader]; !repeated && len(j.joined) >= proto.MaxReaders {
		return j.state, proto.Errorf(proto.CodeTooManyJobs, "job %s has %d readers, which is the limit", j.id, proto.MaxReaders)
	} else if j.joined == nil {
		j.joined = map[uint64][2]int64{}
	}
	j.joined[reader] = [2]int64{j.state.StdoutBytes, j.state.StderrBytes}
	j.broadcast()
	return j.state, nil
}

func (j *job) leave(reader uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	delete(j.joined, reader)
	j.broadcast()
}

// releaseAll lets the job go on without any of its readers.
func (j *job) releaseAll() {
	j.release()
	j.mu.Lock()
	defer j.mu.Unlock()
	j.joined = nil
	j.broadcast()
}

// joinedHave reports whether all who have joined have received a stream up to an offset. The caller holds mu.
func (j *job) joinedHave(stream int, offset int64) bool {
	for _, taken := range j.joined {
		if taken[stream] < offset {
			return false
		}
	}
	return true
}

func (j *job) withNote() (proto.Job, []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.state, j.note
}
