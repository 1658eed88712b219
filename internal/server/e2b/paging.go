package e2b

import (
	"cmp"
	"encoding/base64"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"wsfs/internal/base/errcode"
)

// maxPage is also the default.
const maxPage = 100

// sendPage sorts items by their keys, which must differ, and replies with the page that the query asks
// for. A page's token is its last key, so items that come or go meanwhile do not shift the others.
func sendPage[T any](c *call, items []T, key func(T) string, descending bool) error {
	query := c.r.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage)))
	if err != nil || limit < 1 {
		return errcode.Errorf(errcode.Invalid, "limit is a number from 1 on")
	}
	last, err := base64.RawURLEncoding.DecodeString(query.Get("nextToken"))
	if err != nil {
		return errcode.Errorf(errcode.Invalid, "nextToken is not from an earlier page")
	}
	compare := strings.Compare
	if descending {
		compare = func(a, b string) int { return strings.Compare(b, a) }
	}
	page := []T{}
	for _, item := range items {
		if len(last) == 0 || compare(key(item), string(last)) > 0 {
			page = append(page, item)
		}
	}
	slices.SortFunc(page, func(a, b T) int { return compare(key(a), key(b)) })
	if limit = min(limit, maxPage); len(page) > limit {
		page = page[:limit]
		c.w.Header().Set("X-Next-Token", base64.RawURLEncoding.EncodeToString([]byte(key(page[limit-1]))))
	}
	return c.send(http.StatusOK, page)
}
