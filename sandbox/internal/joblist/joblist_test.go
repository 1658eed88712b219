package joblist

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/record"
)

var box = record.Record{ID: "box"}

func entry(id string, done bool, output int) (e Entry) {
	e.Job = proto.Job{ID: id, Done: done, StdoutBytes: int64(output)}
	e.Output[0] = bytes.Repeat([]byte("x"), output)
	return e
}

func TestTheFileStaysSmallAndHasTheList(t *testing.T) {
	path := filepath.Join(t.TempDir(), "jobs")
	f := NewFile(path, New(box), slog.Default())
	f.Put(entry("service", false, 1))
	for i := range proto.MaxJobs + 10 {
		f.Put(entry(fmt.Sprint(i), true, 40<<10))
	}
	text, err := os.ReadFile(path)
	if err != nil || len(text) > maxGrowth+2*maxOutput {
		t.Fatalf("the file has %d bytes: %v", len(text), err)
	}
	list, err := Decode(append(text, `{"id":"torn","do`...), box)
	if err != nil || !reflect.DeepEqual(list, f.List()) {
		t.Fatalf("the file has another list: %v", err)
	}
	if got := list.Entries; len(got) != proto.MaxJobs || got[0].ID != "service" || got[1].ID != "11" || got[1].Number != 13 {
		t.Errorf("got %d entries, from %s and %s on", len(got), got[0].ID, got[1].ID)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(List{New(box).Header, []Entry{entry("a", true, 3), entry("b", false, 0)}}.Encode())
	f.Add(append(New(box).Encode(), `{"id":"a","stdout_bytes":-1}`...))
	f.Fuzz(func(t *testing.T, text []byte) {
		list, _ := Decode(text, box)
		for _, e := range list.Entries {
			if out, pieces := e.Read([2]int64{0, 1}); out.Offsets[0]+int64(len(pieces[0])) != e.StdoutBytes {
				t.Fatalf("a read of %+v ends elsewhere", e)
			}
		}
		if again, err := Decode(list.Encode(), box); err != nil || len(again.Entries) != len(list.Entries) {
			t.Fatalf("%d entries became %d: %v", len(list.Entries), len(again.Entries), err)
		}
	})
}
