package secrets

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
)

func rule(host, name string, value ...model.HeaderPart) model.HeaderRule {
	return model.HeaderRule{Host: host, Headers: map[string][]model.HeaderPart{name: value}}
}

func TestTheMostSpecificRuleSetsItsHeaders(t *testing.T) {
	s := open(t, testenv.NewMemory(), "default", "", oldKey)
	must(s.Set(ctx, model.SecretSpec{Name: "key", Value: "first"}))
	rules := must(s.SealHeaders(ctx, []model.HeaderRule{
		rule("*.test", "accept", model.HeaderPart{Text: "application/json"}),
		rule("*.B.test", "authorization", model.HeaderPart{Text: "Bearer long-enough"}),
		rule("a.b.test", "x", model.HeaderPart{Text: "is "}, model.HeaderPart{Secret: "key"}),
		{Host: "none.b.test"},
	}))
	must(s.Set(ctx, model.SecretSpec{Name: "key", Value: "second"}))
	for host, want := range map[string]string{
		"b.test": "map[Accept:[application/json]]", "c.a.b.test": "map[Authorization:[Bearer long-enough]] long-enough",
		"A.b.test.": "map[X:[is second]] second", "none.b.test": "map[]", "test": "map[]",
	} {
		headers := must(s.OpenHeaders(ctx, rules, host, 443))
		got := fmt.Sprint(headers.Header)
		for _, secret := range headers.Secrets {
			got += " " + secret.Value
		}
		equal(t, []any{got, HasHeaders(rules, host, 443), HasHeaders(rules, host, 8443)}, []any{want, want != "map[]", false})
	}

	both, retired := open(t, testenv.NewMemory(), "default", "", newKey, oldKey), open(t, testenv.NewMemory(), "default", "", newKey)
	wantError(t, errorOf(retired.OpenHeaders(ctx, rules, "b.test", 443)), errcode.Unavailable, "which this daemon lacks")
	must(retired.OpenHeaders(ctx, both.ResealHeaders(rules), "b.test", 443))
	rules[0].Host = "elsewhere.example"
	wantError(t, errorOf(s.OpenHeaders(ctx, rules, rules[0].Host, 443)), errcode.Unavailable, "altered")
}

func TestARuleSendsASecretOnlyWhereThatMayGo(t *testing.T) {
	s := open(t, testenv.NewMemory(), "default", "", oldKey)
	must(s.Set(ctx, model.SecretSpec{Name: "key", Value: "v", Hosts: []string{"a.test"}}))
	key := model.HeaderPart{Secret: "key"}
	for _, host := range []string{"b.test", "*.test"} {
		wantError(t, errorOf(s.SealHeaders(ctx, []model.HeaderRule{rule(host, "x", key)})), errcode.Forbidden, "other hosts")
	}
	rules := must(s.SealHeaders(ctx, []model.HeaderRule{rule("a.test", "x", key)}))
	must(s.Set(ctx, model.SecretSpec{Name: "key", Value: "v", Hosts: []string{"b.test"}}))
	wantError(t, errorOf(s.OpenHeaders(ctx, rules, "a.test", 443)), errcode.Forbidden, "other hosts")
	must(0, s.Remove(ctx, "key"))
	wantError(t, errorOf(s.OpenHeaders(ctx, rules, "a.test", 443)), errcode.Forbidden, "no secret")
	long := model.HeaderPart{Text: strings.Repeat("x", maxHeaderBytes)}
	wantError(t, errorOf(s.SealHeaders(ctx, []model.HeaderRule{rule("a.test", "x", long)})), errcode.Invalid, "in all")
}

func TestEveryWordThatMayBeACredentialIsHidden(t *testing.T) {
	s := open(t, testenv.NewMemory(), "default", "", oldKey)
	for header, want := range map[string]string{
		"X-Access: 4f9a-77c1-b2":                       "[4f9a-77c1-b2]",
		"X-Tenant: production":                         "[]",
		"Api-Version: 2024-06-01":                      "[]",
		"X-Key: swordfish":                             "[swordfish]",
		"Authorization: Negotiate swordfish":           "[swordfish]",
		"Authorization: Basic dXNlcjpwYXNzd28=":        "[dXNlcjpwYXNzd28=]",
		`Authorization: Sig id="first-one", n="short"`: "[first-one]",
		"Cookie: a=first-one; b=1":                     "[a=first-one first-one]",
	} {
		name, text, _ := strings.Cut(header, ": ")
		rules := must(s.SealHeaders(ctx, []model.HeaderRule{rule("a.test", name, model.HeaderPart{Text: text})}))
		var hidden []string
		for _, secret := range must(s.OpenHeaders(ctx, rules, "a.test", 443)).Secrets {
			hidden = append(hidden, secret.Value)
		}
		equal(t, fmt.Sprint(hidden), want)
	}
	// The proxy remembers only so many.
	many := model.HeaderPart{Text: strings.Repeat("12345678 ", MaxHeaderParts+1)}
	wantError(t, errorOf(s.SealHeaders(ctx, []model.HeaderRule{rule("a.test", "x", many)})), errcode.Invalid, "values")
}

func TestTheRuleInTheFixtureOfFormat2Opens(t *testing.T) {
	const fixture = "../../../testdata/v2/store"
	env := testenv.Dir(t)
	must(0, os.CopyFS(env.Config.URL, os.DirFS(fixture)))
	var rules []record.HeaderRule
	for _, name := range must(filepath.Glob(fixture + "/ns/default/sandboxes/*")) {
		var r record.Record
		must(0, json.Unmarshal(must(os.ReadFile(name)), &r))
		rules = append(rules, r.Headers...)
	}
	s := open(t, env.Open(t), "default", "", "the-key-of-the-fixture-is-no-secret")
	equal(t, must(s.OpenHeaders(ctx, rules, "rule.invalid", 443)).Header.Get("X-Key"), "text plain-value")
}
