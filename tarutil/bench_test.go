package tarutil

import (
	"bytes"
	"io"
	"strings"
	"testing"
)

// BenchmarkGoSource archives and validates the toolchain's source tree.
func BenchmarkGoSource(b *testing.B) {
	src := strings.TrimSpace(sh(b, "", "go env GOROOT")) + "/src"
	for _, c := range []Compression{Zstd, Gzip, Plain} {
		archive, summary := persist(b, src, WriteOptions{Compression: c})
		b.Run("write/"+string(c), func(b *testing.B) {
			b.SetBytes(summary.Bytes)
			for b.Loop() {
				_, err := ArchiveDir(b.Context(), io.Discard, src, WriteOptions{Compression: c})
				must(b, err)
			}
			b.ReportMetric(float64(len(archive)), "archive-bytes")
		})
		b.Run("read/"+string(c), func(b *testing.B) {
			b.SetBytes(summary.Bytes)
			for b.Loop() {
				_, err := Validate(b.Context(), bytes.NewReader(archive), ReadOptions{})
				must(b, err)
			}
		})
	}
}
