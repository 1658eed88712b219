package proto

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/tarutil"
)

var errnoCodes = map[unix.Errno]string{
	unix.ENOENT: CodeNoFile, unix.EEXIST: CodeFileExists,
	unix.EACCES: CodePermission, unix.EPERM: CodePermission, unix.EROFS: CodeReadOnly,
	unix.EISDIR: CodeIsDirectory, unix.ENOTDIR: CodeNotDirectory, unix.ENOTEMPTY: CodeNotEmpty,
	unix.ENOSPC: CodeNoSpace, unix.EDQUOT: CodeNoSpace, unix.EFBIG: CodeNoSpace,
	unix.ELOOP: CodeBadPath, unix.ENAMETOOLONG: CodeBadPath, unix.EILSEQ: CodeBadPath,
	unix.EINVAL: CodeBadPath, unix.EBUSY: CodeBadPath,
}

// RegularOnly returns why a call cannot read or write the content of a file that has a mode.
func RegularOnly(mode uint32) error {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		return nil
	case unix.S_IFDIR:
		return unix.EISDIR
	}
	return Errorf(CodeSpecialFile, "it is a FIFO, device or socket; run a command to use it")
}

// Failure gives the error of a call its code, and a message that names the call.
func (c FileCall) Failure(err error) *Error {
	code := CodeFailed
	if known, ok := errors.AsType[*Error](err); ok {
		code = known.Code
	} else if _, ok := errors.AsType[*tarutil.Error](err); ok {
		code = CodeBadArchive
	} else if errno, ok := errors.AsType[unix.Errno](err); ok && errnoCodes[errno] != "" {
		code = errnoCodes[errno]
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok && c.Op != FileUnpack {
		// Name the failing path only if it differs from the caller's: a parent or a descendant.
		err = failed.Err
		if path.IsAbs(failed.Path) && failed.Path != string(c.Path) {
			err = fmt.Errorf("at %.300q: %w", failed.Path, err)
		}
	}
	return &Error{Code: code, Message: fmt.Sprintf("%s %.300q: %v", strings.TrimPrefix(string(c.Op), rootPrefix), c.Path, err)}
}
