package joblist

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"wsfs/sandbox/internal/record"
)

func TestOnlyThePrintsOfRunningJobsOutlastTheBound(t *testing.T) {
	r, path := record.Record{ID: "box"}, filepath.Join(t.TempDir(), "jobs")
	file := NewFile(path, New(r), slog.New(slog.DiscardHandler))
	for _, id := range []string{"running", "finished"} {
		e := Entry{Prints: file.AddPrints([]string{id})}
		e.ID, e.Done = id, id == "finished"
		file.Put(e)
	}
	var values []string
	for i := range maxPrints - 1 {
		values = append(values, fmt.Sprintf("value-%03d", i))
	}
	file.AddPrints(values)
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	list, err := Decode(text, r)
	found := list.Prints.Find([]byte("running finished value-000"))
	if err != nil || len(list.Prints) != maxPrints || !slices.Equal(found, []string{"running", "value-000"}) {
		t.Errorf("%d prints find %q, error %v", len(list.Prints), found, err)
	}
}
