package pack

// Compress returns plain as one zstd frame, or nil if that does not pay. It is for bytes that are
// stored outside a pack, under a checksum of their own.
func Compress(plain []byte) []byte {
	if len(plain) > MaxBlob {
		return nil
	}
	if frame, codec := encode(plain, new([]byte)); codec == Zstd {
		return frame
	}
	return nil
}

// Decompress is the inverse of Compress.
func Decompress(frame []byte) ([]byte, error) {
	plain, err := decoder().DecodeAll(frame, nil)
	if err != nil {
		return nil, ErrDamaged
	}
	return plain, nil
}
