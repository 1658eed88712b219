package disksort

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
)

// runBuffer is the size of the buffer through which a run is written or read.
const runBuffer = 32 << 10

// runFile is a series of runs, each of which has records in order. A record is three uvarints:
// the bytes that its key shares with the key before, the key's other bytes, and the value's. Those
// other bytes and the value follow. So paths in a deep directory take little room.
//
// A nil runFile has no runs.
type runFile struct {
	file *os.File
	ends []int64 // of each run
}

func newRunFile(dir string) (*runFile, error) {
	file, err := os.CreateTemp(dir, ".sort-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &runFile{file: file}, nil
}

func (f *runFile) close() {
	if f != nil {
		_ = f.file.Close() // its content is no longer needed
	}
}

// add appends a run.
func (f *runFile) add(records source) error {
	out := bufio.NewWriterSize(f.file, runBuffer)
	var last, record []byte
	for {
		key, value, err := records()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		shared := 0
		for shared < min(len(key), len(last)) && key[shared] == last[shared] {
			shared++
		}
		record = record[:0]
		for _, n := range [...]int{shared, len(key) - shared, len(value)} {
			record = binary.AppendUvarint(record, uint64(n))
		}
		record, last = append(append(record, key[shared:]...), value...), append(last[:0], key...)
		if _, err := out.Write(record); err != nil {
			return err
		}
	}
	if err := out.Flush(); err != nil {
		return err
	}
	end, err := f.file.Seek(0, io.SeekCurrent)
	f.ends = append(f.ends, end)
	return err
}

// sources returns a source for each run.
func (f *runFile) sources() (all []source) {
	if f == nil {
		return nil
	}
	var start int64
	for _, end := range f.ends {
		all, start = append(all, readRun(io.NewSectionReader(f.file, start, end-start))), end
	}
	return all
}

func readRun(run *io.SectionReader) source {
	in := bufio.NewReaderSize(run, runBuffer)
	var record []byte // the key, and then the value
	return func() (key, value []byte, err error) {
		var sizes [3]uint64
		for i := 0; err == nil && i < len(sizes); i++ {
			sizes[i], err = binary.ReadUvarint(in)
		}
		if err != nil {
			return nil, nil, checkEnd(run, err)
		}
		shared, keySize, size := int(sizes[0]), int(sizes[0]+sizes[1]), int(sizes[0]+sizes[1]+sizes[2])
		record = slices.Grow(record[:shared], size-shared)[:size]
		_, err = io.ReadFull(in, record[shared:])
		return record[:keySize], record[keySize:], checkEnd(run, err)
	}
}

// checkEnd keeps a file that ends early from passing for the end of a run.
func checkEnd(run *io.SectionReader, err error) error {
	if errors.Is(err, io.EOF) {
		if read, _ := run.Seek(0, io.SeekCurrent); read < run.Size() { // that cannot fail
			return io.ErrUnexpectedEOF
		}
	}
	return err
}
