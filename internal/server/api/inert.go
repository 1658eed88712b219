package api

import (
	"mime"
	"net/http"
	"path"
	"strconv"
	"strings"
	"unicode"

	"github.com/danielgtaylor/huma/v2"
)

// The API shares its origin with the console, and many replies have a guest's bytes. So no browser may
// show a reply as a page, lend it to another origin's page, or keep it.
var inertHeaders = map[string]string{
	"X-Content-Type-Options":       "nosniff",
	"Content-Security-Policy":      "sandbox; default-src 'none'",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Cache-Control":                "no-store",
}

const dispositionHeader = "Content-Disposition"

func makeInert(h http.Header) {
	for name, value := range inertHeaders {
		h.Set(name, value)
	}
}

// keepInert gives a holder's reply the headers that ours would have had. The holder may be of an older release.
func keepInert(theirs, ours http.Header) {
	for name, values := range ours {
		if inertHeaders[name] != "" || name == dispositionHeader {
			theirs[name] = values
		}
	}
}

// nameDownload is the middleware that has a browser save each reply of bytes as a file.
func nameDownload(ctx huma.Context, next func(huma.Context)) {
	if ok := ctx.Operation().Responses["200"]; ok != nil && ok.Content[binaryType] != nil {
		ctx.SetHeader(dispositionHeader, attachment(downloadName(ctx)))
	}
	next(ctx)
}

func downloadName(ctx huma.Context) (name, suffix string) {
	if name = path.Base(ctx.Query("path")); strings.Trim(name, "./") == "" {
		name = ctx.Param("name")
	}
	portable, _ := strconv.ParseBool(ctx.Query("portable"))
	switch route, compression := path.Base(ctx.Operation().Path), ctx.Query("compression"); {
	case route != "archive" && route != "tree":
		return name, ""
	case route == "tree" || compression == "none" || compression == "" && portable:
		return name, ".tar"
	case compression == "gzip":
		return name, ".tar.gz"
	default:
		return name, ".tar.zst"
	}
}

// maxFileName bounds the bytes of a download's name, before its suffix.
const maxFileName = 240

// attachment returns a Content-Disposition. A guest may have chosen the name, so what could hide or
// escape is replaced.
func attachment(name, suffix string) string {
	name = strings.ToValidUTF8(name[:min(len(name), maxFileName)], "_")
	name = strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) || strings.ContainsRune(`"\/`, r) {
			return '_'
		}
		return r
	}, name)
	return mime.FormatMediaType("attachment", map[string]string{"filename": name + suffix})
}
