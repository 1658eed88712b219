package objstore

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Almost any text is a valid path, so a mistyped location would become a new, empty
// store. The checks here refuse what is probably a typo. Whoever means such a name says
// so by starting it with "./" or ending it with "/".

const quotes = "\"'`‘’“”"

var (
	brokenS3URL = regexp.MustCompile(`^(?i)s3([an]?:|;?//)`)
	otherScheme = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]*):/`)
)

// Mistyped returns why the location of a file or an object is probably not what
// was meant, or nothing. The result continues a sentence that starts with the
// location's name, and does not quote the text, which may hold a secret.
func Mistyped(text string) (cause string) {
	cause = badStart(text)
	if cause == "" {
		cause = badEnd(text)
	}
	return cause
}

func badStart(text string) string {
	first, _ := utf8.DecodeRuneInString(text)
	scheme := otherScheme.FindStringSubmatch(text)
	switch {
	case IsS3URL(text):
	case unicode.IsSpace(first) || first == '\ufeff':
		return "starts with a space"
	case strings.ContainsRune(quotes, first):
		return "starts with a quote"
	case first == '$':
		return "starts with a variable that no shell has expanded"
	case first == '~' && text != "~" && !strings.HasPrefix(text, "~/"):
		return "starts with another user's home directory, which only a shell expands"
	case brokenS3URL.MatchString(text):
		return "is not of the form s3://BUCKET/KEY"
	case scheme != nil:
		return fmt.Sprintf("has the unknown scheme %q", scheme[1])
	}
	return ""
}

func badEnd(text string) string {
	last, _ := utf8.DecodeLastRuneInString(text)
	switch {
	case last == '/':
	case strings.ContainsRune(text, '\r'):
		return "has a carriage return, as from a file with Windows line ends"
	case strings.ContainsFunc(text, unicode.IsControl):
		return "has a control character"
	case unicode.IsSpace(last):
		return "ends with a space"
	case strings.ContainsRune(quotes, last):
		return "ends with a quote"
	case strings.Contains(text, " # "):
		return "has a comment in it"
	}
	return ""
}

// checkWord refuses an endpoint, a region or a key with characters that none can have.
func checkWord(what, text string) error {
	found := ""
	switch {
	case strings.ContainsRune(text, '\r'):
		found = "a carriage return, as from a file with Windows line ends"
	case strings.TrimSpace(text) != text:
		found = "a space or a line break at one end"
	default:
		return nil
	}
	return &Error{ErrConfig, what + " has " + found, "remove it"}
}

// ExpandHome replaces a leading "~" or "~/" by the home directory, as a shell
// would have. It fails if the text also names something as it stands.
func ExpandHome(text string) (string, error) {
	if text != "~" && !strings.HasPrefix(text, "~/") {
		return text, nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("starts with ~, but %w: give the full path", err)
	}
	expanded := strings.TrimSuffix(home, "/") + text[1:]
	if _, err := os.Lstat(text); err == nil {
		return "", fmt.Errorf("could be %q in your home directory, or %q, which exists: give one of the two", expanded, "./"+text)
	}
	return expanded, nil
}

// ResolveURL is ResolveDir for a store, which may also be in a bucket.
func ResolveURL(text string) (string, error) {
	if !IsS3URL(text) {
		return ResolveDir(text)
	}
	if cause := badEnd(text); cause != "" {
		return "", refuseTypo(cause, text+"/")
	}
	return text, nil
}

// ResolveDir returns the absolute path of a directory as a user gave it, in a
// form that it accepts again. An error continues a sentence, as Mistyped does.
func ResolveDir(text string) (string, error) {
	first, _, _ := strings.Cut(text, "/")
	start, end := badStart(text), badEnd(text)
	switch {
	case IsS3URL(text):
		return "", errors.New("must be a local directory")
	case start == "" && strings.Contains(first, ":"):
		start = "has a colon in its first part, like a server's address, which belongs in --endpoint"
	case start == "" && strings.HasPrefix(text, "-"):
		start = "looks like a flag"
	}
	switch {
	case start != "" && end != "":
		return "", refuseTypo(start, "./"+text+"/")
	case start != "":
		return "", refuseTypo(start, "./"+text)
	case end != "":
		return "", refuseTypo(end, text+"/")
	}
	path, err := ExpandHome(text)
	if err != nil {
		return "", err
	}
	if path, err = filepath.Abs(path); err != nil {
		return "", fmt.Errorf("is relative to an unknown directory: %w", err)
	}
	if badEnd(path) != "" {
		path += "/"
	}
	return path, nil
}

func refuseTypo(cause, literal string) error {
	if strings.Contains(literal, "@") { // it may be a URL with keys in it
		return fmt.Errorf(`%s; if you do mean that name, end it with "/" and start a relative path with "./"`, cause)
	}
	return fmt.Errorf("%s; if you do mean that name, write %q", cause, literal)
}
