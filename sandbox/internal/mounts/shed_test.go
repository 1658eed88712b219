package mounts

import (
	"encoding/binary"
	"encoding/json"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/guest/proto"
)

// shedding is a set with a bridge and a FUSE mount, whose agent gives layout for an answer.
type shedding struct {
	*Set
	t     *testing.T
	agent *unruly
	fuse  *bucketMount
}

func newShedding(t *testing.T, layout proto.Message) shedding {
	agent := &unruly{answers: map[proto.Op]proto.Message{proto.OpLayout: layout}}
	b, _ := bridgeTo(t, agent)
	m := &bucketMount{relayed: relayed{set: b.set, at: site{stream: 2}}}
	b.set.mounts = []mount{b, m}
	return shedding{b.set, t, agent, m}
}

func (s shedding) request(op fusemsg.Opcode, node uint64, size uint32) {
	in := fuse.ReadIn{InHeader: fuse.InHeader{Opcode: uint32(op), NodeId: node}, Size: size}
	s.fuse.cached.watch(func([]byte, func([]byte)) {})(must(binary.Append(nil, binary.NativeEndian, in)), nil)
}

func (s shedding) expect(sheds ...proto.Shed) {
	s.t.Helper()
	must(0, s.ShedCaches(s.t.Context()))
	var want []string
	for _, shed := range sheds {
		want = append(want, string(proto.OpShed)+string(must(json.Marshal(shed))))
	}
	s.agent.mu.Lock()
	defer s.agent.mu.Unlock()
	if !slices.Equal(s.agent.moves, want) {
		s.t.Fatalf("got %.200q, want %q", s.agent.moves, want)
	}
	s.agent.moves = nil
}

func TestAGuestDropsTheLargerFilesThatItHasUsedSinceTheLastSave(t *testing.T) {
	s := newShedding(t, answer(proto.Layout{Address: 4096}))
	s.request(fusemsg.Read, 7, minShed)
	s.request(fusemsg.Read, 8, minShed-1)
	s.request(fusemsg.Write, 9, minShed/2)
	s.request(fusemsg.Write, 9, minShed/2)
	s.request(fusemsg.ReadDir, 10, minShed)
	s.expect(proto.Shed{Stream: 2, Nodes: []uint64{7, 9}})
	s.expect()

	for node := range uint64(proto.MaxShed + 1) {
		s.request(fusemsg.Read, node, 1)
	}
	if len(s.fuse.cached.moved) > proto.MaxShed {
		t.Fatal("the set of nodes has no bound")
	}
	s.expect(proto.Shed{All: true})
	s.expect()

	s.cachesUnknown = true
	s.agent.answers[proto.OpShed] = proto.Message{Error: &proto.Error{Code: proto.CodeFailed}} // which fails no save
	s.expect(proto.Shed{All: true})
	s.expect()
}

func TestAGuestThatCannotShowItsFreePagesKeepsItsCaches(t *testing.T) {
	for _, layout := range []proto.Message{answer(proto.Layout{}), {Error: &proto.Error{Code: proto.CodeUnknownOp}}} {
		s := newShedding(t, layout)
		s.request(fusemsg.Read, 7, minShed)
		s.expect()
		if free, err := s.guest.FreePages(nil); free != nil || err != nil {
			t.Fatalf("got %v and %v", free, err)
		}
	}
}
