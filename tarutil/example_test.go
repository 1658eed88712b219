package tarutil_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"time"

	"wsfs/tarutil"
)

// A sparse file of 100 GiB costs only its data, in both directions.
func Example() {
	var archive bytes.Buffer
	w, err := tarutil.NewWriter(&archive, tarutil.WriteOptions{})
	if err != nil {
		log.Fatal(err)
	}
	disk := &tarutil.Entry{Path: "disk.img", Type: tarutil.File, Mode: 0o644, ModTime: time.Unix(1, 5), Size: 100 << 30}
	err = w.Add(disk, tarutil.Content{
		Extents: func() ([]tarutil.Extent, error) { return []tarutil.Extent{{Offset: 1 << 30, Length: 5}}, nil },
		Copy: func(d *tarutil.DataWriter) error {
			_, err := d.WriteAt([]byte("hello"), 1<<30)
			return err
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	written, err := w.Close()
	if err != nil {
		log.Fatal(err)
	}

	r, err := tarutil.NewReader(context.Background(), &archive, tarutil.ReadOptions{SHA256: written.SHA256})
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()
	for {
		e, err := r.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			log.Fatal(err)
		}
		fmt.Println(e.Type, e.Path, e.Size)
		for {
			offset, data, err := r.ReadRun()
			if errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				log.Fatal(err)
			}
			fmt.Printf("%d: %s\n", offset, bytes.TrimRight(data, "\x00"))
		}
	}
	// Output:
	// directory . 0
	// file disk.img 107374182400
	// 1073741824: hello
}
