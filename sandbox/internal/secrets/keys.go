package secrets

import (
	"bytes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/crypto/chacha20poly1305"
	"golang.org/x/sys/unix"

	"wsfs/internal/base/atomicfile"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox/policy"
)

// KeyFile is the name, in the state directory, of the key that a daemon makes if none is configured.
const KeyFile = "secret-key"

// Sealed bytes are a version, the key's ID, a nonce, and the output of XChaCha20-Poly1305.
const (
	sealVersion = 1
	keyIDSize   = 8
	nonceStart  = 1 + keyIDSize
	headerSize  = nonceStart + chacha20poly1305.NonceSizeX
)

var errAltered = errcode.New(errcode.Damaged, "it was damaged or altered in the store")

// Keys seals and opens the bytes of one namespace under the daemons' keys. It is safe for concurrent use.
type Keys struct {
	Namespace string
	StateDir  string
	Log       *slog.Logger
	// Given returns the keys that the operator has configured, if any. The first seals.
	Given func() []string
}

type key struct {
	id   []byte
	aead cipher.AEAD
}

func derive(text string) key {
	// Neither call can fail with these lengths.
	material, _ := hkdf.Key(sha256.New, []byte(text), nil, "snapd secret key", keyIDSize+chacha20poly1305.KeySize)
	aead, _ := chacha20poly1305.NewX(material[keyIDSize:])
	return key{material[:keyIDSize], aead}
}

// Configured reports whether the operator has given a key, which other daemons can be expected to have.
func (k *Keys) Configured() bool { return len(k.Given()) > 0 }

// Path returns where this host keeps the key that it has made, or will make.
func (k *Keys) Path() string { return filepath.Join(k.StateDir, KeyFile) }

// Seal encrypts bytes, and binds them to the namespace and to purpose. If no key is configured it
// uses the one at Path, which it first makes if there is none.
func (k *Keys) Seal(plain []byte, purpose ...string) ([]byte, error) {
	texts := k.Given()
	if len(texts) == 0 {
		var err error
		if texts, err = k.readOrMake(); err != nil {
			return nil, errcode.Errorf(errcode.Unavailable, "%v; tell the operator", err)
		}
	}
	first := derive(texts[0])
	header := slices.Concat([]byte{sealVersion}, first.id, make([]byte, chacha20poly1305.NonceSizeX))
	_, _ = rand.Read(header[nonceStart:]) // never fails
	return first.aead.Seal(header, header[nonceStart:], plain, k.binding(purpose)), nil
}

// Open is the reverse of Seal, with any of the configured keys or the one at Path. Its error
// completes a sentence such as "cannot read X: ".
func (k *Keys) Open(sealed []byte, purpose ...string) ([]byte, error) {
	if KeyID(sealed) == "" {
		return nil, errAltered
	}
	found, ok := find(k.Given(), sealed)
	if !ok {
		own, err := k.read()
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, errcode.Errorf(errcode.Unavailable, "%v", err)
		} else if found, ok = find(own, sealed); !ok {
			return nil, errcode.Errorf(errcode.Unavailable,
				"it is encrypted under the key %s, which this daemon lacks (the operator can add it to secret_keys)", KeyID(sealed))
		}
	}
	plain, err := found.aead.Open(nil, sealed[nonceStart:headerSize], sealed[headerSize:], k.binding(purpose))
	if err != nil {
		return nil, errAltered
	}
	return plain, nil
}

// KeyID names the key that bytes were sealed under. It is empty if they are not from Seal.
func KeyID(sealed []byte) string {
	if len(sealed) < headerSize || sealed[0] != sealVersion {
		return ""
	}
	return hex.EncodeToString(sealed[1:nonceStart])
}

func find(texts []string, sealed []byte) (key, bool) {
	for _, text := range texts {
		if k := derive(text); bytes.Equal(k.id, sealed[1:nonceStart]) {
			return k, true
		}
	}
	return key{}, false
}

// firstID returns the ID of the first configured key, if the daemon has others too.
func (k *Keys) firstID() (id string, hasOthers bool) {
	given := k.Given()
	if len(given) == 0 {
		return "", false
	}
	own, _ := k.read() // one that cannot be read opens nothing
	return hex.EncodeToString(derive(given[0]).id), len(given)+len(own) > 1
}

func (k *Keys) binding(purpose []string) (data []byte) {
	for _, part := range slices.Concat([]string{k.Namespace}, purpose) {
		data = append(binary.AppendUvarint(data, uint64(len(part))), part...)
	}
	return data
}

// read goes to the disk each time, so that nothing is sealed under a key that is only in memory.
func (k *Keys) read() ([]string, error) {
	text, err := os.ReadFile(k.Path())
	if err != nil {
		return nil, fmt.Errorf("read the key for secrets: %w", err)
	}
	keys, err := policy.ParseSecretKeys(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", k.Path(), err)
	}
	return keys, nil
}

// readOrMake holds a lock on the state directory, so that all its daemons end up with one key, and
// none uses that before it is on the disk.
func (k *Keys) readOrMake() ([]string, error) {
	dir, err := os.Open(k.StateDir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return nil, fmt.Errorf("lock %s: %w", k.StateDir, err)
	}
	if keys, err := k.read(); err == nil {
		return keys, dir.Sync() // its maker may have died before it did this
	} else if !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	random := make([]byte, chacha20poly1305.KeySize)
	_, _ = rand.Read(random) // never fails
	text := hex.EncodeToString(random)
	if err := atomicfile.WriteFile(k.Path(), []byte(text+"\n")); err != nil {
		return nil, fmt.Errorf("make a key for secrets in %s: %w", k.Path(), err)
	}
	k.Log.Warn("made a key for secrets; keep a copy, and give it to the store's other daemons with secret_keys", "path", k.Path())
	return []string{text}, nil
}
