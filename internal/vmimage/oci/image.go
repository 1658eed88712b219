// Package oci turns an OCI image, from a registry or an archive, into a
// read-only ext4 disk.
//
// Nothing in an image is trusted, and no name in one is ever used as a path on the host. The layers
// are merged into a tree in memory, with the files' data in one temporary file, and the disk is
// written from that.
package oci

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const (
	// MaxBytes bounds an archive, and all layers of an image once unpacked.
	MaxBytes = 32 << 30

	// Compressed data may expand to maxRatio times its size, plus freeBytes.
	maxRatio, freeBytes = 100, 512 << 20

	maxDocument   = 4 << 20 // a manifest, an index or a configuration
	maxSettings   = 64 << 10
	maxLayers     = 256
	maxIndexDepth = 4
	maxName       = 512
	maxWindow     = 128 << 20 // of a zstd decoder
	bufferSize    = 256 << 10
)

func invalid(format string, args ...any) error {
	return errcode.Errorf(errcode.Invalid, format, args...)
}

// malformed reports an error as a damaged image, unless it already has a known cause.
func malformed(err error) error {
	_, local := errors.AsType[*os.PathError](err)
	_, coded := errors.AsType[errcode.Error](err)
	if err == nil || local || coded || errors.Is(err, context.Canceled) {
		return err
	}
	return invalid("it is damaged or cut short: %.300q", err.Error())
}

// Name is a valid reference to an image.
type Name struct{ ref name.Reference }

// ParseName reads a reference as Docker does.
func ParseName(text string) (Name, error) {
	if strings.HasPrefix(text, "/") || strings.HasPrefix(text, ".") {
		return Name{}, invalid("an image is a name, not a path; `snapd image load` takes a file")
	}
	ref, err := name.ParseReference(text)
	if err == nil && isLoopback(ref.Context().RegistryStr()) {
		ref, err = name.ParseReference(text, name.Insecure)
	}
	if err != nil || len(text) > maxName || strings.Contains(text, "..") || strings.Contains(text, "//") {
		if strings.Contains(text, "@") {
			text = "with an @" // do not quote it: a password may precede the @
		} else {
			text = fmt.Sprintf("%.200q", text)
		}
		return Name{}, invalid("the image name %s is not valid; write [REGISTRY/]REPOSITORY[:TAG][@sha256:DIGEST], with the repository in lower case", text)
	}
	return Name{ref}, nil
}

// String returns the canonical form of the name: the shortest that includes its tag.
func (n Name) String() string {
	full := n.ref.Name()
	short, ok := strings.CutPrefix(full, name.DefaultRegistry+"/")
	if !ok {
		return full
	}
	for _, text := range []string{strings.TrimPrefix(short, "library/"), short} {
		if ref, err := name.ParseReference(text); err == nil && ref.Name() == full {
			return text
		}
	}
	return full
}

// Pinned reports whether the name includes a digest.
func (n Name) Pinned() bool {
	_, ok := n.ref.(name.Digest)
	return ok
}

// Config is what a sandbox takes from an image besides its files.
type Config struct {
	Env     []string
	User    string
	WorkDir string
}

// Image is an image of which only the manifest has been read.
type Image struct {
	config blob
	layers []blob
}

// Digest returns the digest of the image's configuration, which Docker calls its ID. It covers
// every layer, however the layer is compressed or transported.
func (i *Image) Digest() string { return i.config.digest.String() }

// blob is a manifest, a configuration or a layer.
type blob struct {
	digest v1.Hash // zero for a layer of `docker save`, which has only its diff ID
	open   func() (io.ReadCloser, error)
}

// source is a registry or an OCI layout.
type source interface {
	manifest(v1.Hash) ([]byte, error)
	blob(v1.Hash) blob
}

// document is a manifest or an index.
type document struct {
	Manifests []v1.Descriptor
	Config    v1.Descriptor
	Layers    []v1.Descriptor
}

func runsHere(d v1.Descriptor) bool {
	return d.Platform == nil || d.Platform.OS == "linux" && d.Platform.Architecture == "amd64"
}

var errPlatform = invalid("it is not for linux/amd64; choose or build one that is")

// resolve follows a manifest or an index to the image for linux/amd64.
func resolve(from source, text []byte) (*Image, error) {
	for range maxIndexDepth {
		var doc document
		if err := json.Unmarshal(text, &doc); err != nil {
			return nil, malformed(err)
		}
		if len(doc.Manifests) == 0 {
			if doc.Config.Digest.Algorithm != "sha256" {
				return nil, invalid("its manifest is not that of an OCI or Docker schema 2 image with SHA-256 digests; build or push it with a current tool")
			}
			image := &Image{config: from.blob(doc.Config.Digest)}
			for _, layer := range doc.Layers {
				image.layers = append(image.layers, from.blob(layer.Digest))
			}
			return image, nil
		}
		i := slices.IndexFunc(doc.Manifests, runsHere)
		if i < 0 {
			return nil, errPlatform
		}
		var err error
		if text, err = from.manifest(doc.Manifests[i].Digest); err != nil {
			return nil, err
		}
	}
	return nil, invalid("its indexes are nested more than %d deep", maxIndexDepth)
}

// read returns a small blob, after verifying its digest.
func (b blob) read() ([]byte, error) {
	src, err := b.open()
	if err != nil {
		return nil, err
	}
	defer src.Close()
	content := newVerifier(src)
	data, err := io.ReadAll(io.LimitReader(content, maxDocument+1))
	if err != nil {
		return nil, malformed(err)
	} else if len(data) > maxDocument {
		return nil, invalid("a manifest or configuration may have at most %d MiB", maxDocument>>20)
	}
	return data, content.check(b.digest)
}

type verifier struct {
	io.Reader
	hash hash.Hash
}

func newVerifier(src io.Reader) verifier {
	h := sha256.New()
	return verifier{io.TeeReader(src, h), h}
}

func (v verifier) sum() v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", v.hash.Sum(nil))}
}

// check reads the remaining data, and compares its digest with want unless that is zero.
func (v verifier) check(want v1.Hash) error {
	if _, err := io.Copy(io.Discard, v); err != nil {
		return malformed(err)
	} else if want != (v1.Hash{}) && v.sum() != want {
		return invalid("a blob should have the digest %s but has %s, so it is damaged or was altered", want, v.sum())
	}
	return nil
}

// budget counts compressed and uncompressed bytes, to enforce the limits on size.
type budget struct {
	ctx           context.Context
	packed, plain int64
}

var errTooLarge = invalid("it is larger than %d GiB, the limit", MaxBytes>>30)

type metered struct {
	src    io.Reader
	budget *budget
	count  *int64
}

func (m metered) Read(p []byte) (int, error) {
	n, err := m.src.Read(p)
	*m.count += int64(n)
	if over := m.budget.check(); over != nil {
		return 0, over
	}
	return n, err
}

func (b *budget) check() error {
	if max(b.packed, b.plain) > MaxBytes {
		return errTooLarge
	} else if b.plain > freeBytes+maxRatio*b.packed {
		return invalid("it unpacks to over %d times its size, as a decompression bomb does; leave out large files of zeros, or do not compress it", maxRatio)
	}
	return context.Cause(b.ctx)
}

func (b *budget) input(src io.Reader) io.Reader { return metered{src, b, &b.packed} }

// decompress returns the content of a stream that is plain, gzip or zstd.
func (b *budget) decompress(src io.Reader) (plain io.Reader, release func(), err error) {
	raw := bufio.NewReaderSize(src, bufferSize)
	magic, err := raw.Peek(4)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, nil, malformed(err)
	}
	plain, release, err = raw, func() {}, nil
	if bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")) {
		plain, err = gzip.NewReader(raw)
	} else if string(magic) == "\x28\xb5\x2f\xfd" {
		var z *zstd.Decoder
		z, err = zstd.NewReader(raw, zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderConcurrency(1))
		plain, release = z, z.Close
	}
	return metered{plain, b, &b.plain}, release, malformed(err)
}
