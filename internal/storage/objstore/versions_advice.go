package objstore

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// QuickCount is a limit for Versions.Count that takes about 50 requests.
const QuickCount = 50_000

// Advice says in a sentence what a count has found, and what can be done about it. The rule is
// empty if the bucket needs none. Both are empty for a bucket that is not known to keep versions.
func (v *Versions) Advice(ctx context.Context, old OldVersions) (note, rule string) {
	if !v.Kept() && old.Count == 0 {
		return "", ""
	}
	note = "the bucket is versioned"
	if v.State == VersioningSuspended {
		note = "the bucket's versioning is suspended"
	}
	size := humanize.IBytes(uint64(old.Bytes))
	switch {
	case old.Err != nil:
		note += fmt.Sprintf(", and its old versions cannot be counted (%v)", old.Err)
	case old.More:
		note += ", and old versions keep more than " + size
	default:
		note += ", and old versions keep " + size
	}
	if days := v.ExpiryDays(ctx); days > 0 {
		return note + "; a lifecycle rule removes them after " + english.Plural(days, "day", ""), ""
	}
	return note + "; only `wsfs gc --purge-versions` or a lifecycle rule removes them", v.Rule()
}

// RuleHelp says how to apply a rule from Advice.
func RuleHelp(rule string) string {
	return "add this rule with `mc ilm rule import` or `aws s3api put-bucket-lifecycle-configuration`, which replace all of a bucket's rules: " + rule
}

// addVersions never fails, since versions may be what the operator wants.
func (r *report) addVersions(ctx context.Context, b backend) {
	v := FindVersions(ctx, b, MarkerKey)
	if v.s3 == nil {
		return
	}
	note, rule := v.Advice(ctx, v.Count(ctx, "", QuickCount))
	check := Check{Name: "versioning", OK: true, Detail: note}
	switch {
	case rule != "":
		check.Hint = RuleHelp(rule)
	case note == "" && v.State == VersioningUnknown:
		check.Detail = "unknown; the keys need s3:GetBucketVersioning to ask"
	case note == "":
		check.Detail = "off, so a delete frees its space"
	}
	*r = append(*r, check)
}

func jsonString(s string) []byte {
	quoted, _ := json.Marshal(s) // a string cannot fail
	return quoted
}
