package policy

import (
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"
)

// sample returns the config file that the docs show.
func sample(t testing.TB) string {
	page, err := os.ReadFile("../../docs/security.md")
	_, rest, _ := strings.Cut(string(page), "```yaml\n")
	text, _, found := strings.Cut(rest, "```")
	if err != nil || !found {
		t.Fatal("the docs have no sample: ", err)
	}
	return text
}

func TestTheSampleIsReadAsEditorsSaveIt(t *testing.T) {
	text := sample(t)
	for _, variant := range []string{text, "\ufeff" + text, strings.ReplaceAll(text, "\n", "\r\n"), "---\n" + text + "...\n", text + "---\n"} {
		c, err := parse([]byte(variant))
		if err != nil {
			t.Fatal(err)
		}
		if n := c.Namespace("agents"); n.Caps.Memory != 4<<30 || len(n.Defaults.Egress) != 2 || n.Keys[0].File == "" || c.Namespace("other") != nil {
			t.Fatalf("got %+v", n)
		}
	}
}

func TestAMistakeNamesItsLine(t *testing.T) {
	const a = "namespaces:\n  a:\n"
	for text, want := range map[string]string{
		"# policy\naudit_lgo: x\n":                            `line 2: there is no setting "audit_lgo"; here there are version, audit_log,`,
		a + "    caps:\n      memroy: 1G\n":                   `line 4: there is no setting "namespaces.a.caps.memroy"`,
		a + "    caps: {memory: 512}\n":                       "line 3: namespaces.a.caps.memory: give a size with its unit",
		a + "    caps: {cpus: 1.5}\n":                         "line 3: namespaces.a.caps.cpus: give a whole number",
		a + "    caps: {lifetime: 3600}\n":                    "line 3: namespaces.a.caps.lifetime: give a time",
		a + "    caps: {cpus: -1}\n":                          "line 3: namespaces.a.caps.cpus: a cap cannot be negative",
		a + "    caps: {sandboxes: 0}\n":                      "line 3: namespaces.a.caps.sandboxes: a cap of 0 would allow nothing",
		a + "    caps: {cpus: 0}\n":                           "line 3: namespaces.a.caps.cpus: a cap of 0",
		a + "    caps: {lifetime: 0s}\n":                      "line 3: namespaces.a.caps.lifetime: a cap of 0",
		a + "    caps: {workspace: 0}\n":                      "line 3: namespaces.a.caps.workspace: a cap of 0",
		a + "    egress: pypi.org\n":                          "line 3: namespaces.a.egress: give a list",
		a + "    egress:\n":                                   "line 3: namespaces.a.egress: give a list, or []",
		a + "    egress:\n    - a.org\n    - https://b.org\n": "line 5: namespaces.a.egress[1]: write a host as",
		a + "    egress: [*.a.org]\n":                         "starts with * in quotes",
		a + "    keys: [hush-hush]\n":                         "line 3: namespaces.a.keys[0]: give settings",
		a + "    keys: [{name: k, sha256: hush}]\n":           "line 3: namespaces.a.keys[0]: sha256 is",
		a + "    keys: [{name: k, value: hush}]\n":            `line 3: there is no setting "namespaces.a.keys[0].value"`,
		a + "    defaults:\n      secrets: [nope]\n":          "line 4: namespaces.a.defaults.secrets[0]: no secret",
		a + "    buckets: [{url: /etc}]\n":                    "line 3: namespaces.a.buckets[0]: ",
		a + "    read_only_paths: [../x]\n":                   "line 3: namespaces.a.read_only_paths[0]: give a path",
		a + "    images: []\n    images: [x]\n":               "line 4: \"namespaces.a.images\" is set on line 3 too",
		"namespaces:\n  no/name:\n":                           "line 2: namespaces.no/name: ",
		"namespaces:\n":                                       "line 1: namespaces: list at least one",
		"secrets:\n  token: hush\n":                           "line 2: secrets.token: give settings",
		"secrets:\n  my-token: {env: X}\n":                    "line 2: secrets.my-token: give `as`",
		"tls: {cert: c}\n":                                    "line 1: tls: give both",
		"private_networks: [lan]\n":                           "line 1: private_networks[0]: give an address",
		"audit_log: a\n---\ntls: {}\n":                        "line 2: a second document",
		"audit_log = \"a\"\n":                                 "line 1: write the settings in YAML",
		"tls:\n\tcert: c\n":                                   "line 2: ",
		"version: 2\nnew: setting\n":                          "upgrade snapd",
		"# nothing\n":                                         "is empty",
	} {
		if _, err := parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestCapsMeanWhatWasTyped(t *testing.T) {
	c, err := parse([]byte("namespaces: {a: {caps: {lifetime: 7d, sandboxes: 010, cpus: '2'}}}"))
	if err != nil {
		t.Fatal(err)
	}
	if caps := c.Namespace("a").Caps; caps.Lifetime != 7*24*time.Hour || caps.Sandboxes != 10 || caps.CPUs != 2 {
		t.Fatalf("got %+v", caps)
	}
}

func TestListsAdmitOnlyWhatTheyName(t *testing.T) {
	c, err := parse([]byte(`
image_aliases: {py: "python:3.12", other: "evil.example/x"}
namespaces:
  a:
    images: ["python:*", "registry.example/team/**"]
    buckets: [{url: "s3://data/in", read_only: true}, {url: "s3://out", profile: p}, {url: "s3://public", endpoint: e, anonymous: true}, {url: "s3://open", anonymous: true}]`))
	if err != nil {
		t.Fatal(err)
	}
	n := c.Namespace("a")
	for name, allowed := range map[string]bool{
		"python:3.12": true, "py": true, DefaultImage: true, "registry.example/team/a/b:1": true, "other": false,
		"python:5000/evil": false, "registry.example/team-b/x": false, "registry.example/team/../b": false, "busybox:host": false,
	} {
		if _, err := n.Image(name); (err == nil) != allowed {
			t.Errorf("image %s: %v", name, err)
		}
	}
	for want, allowed := range map[Bucket]bool{
		{URL: "s3://data/in/", ReadOnly: true}: true, {URL: "s3://data/in/a", ReadOnly: true}: true, {URL: "s3://out/x", Profile: "p"}: true,
		{URL: "s3://data/in"}: false, {URL: "s3://data/inner", ReadOnly: true}: false, {URL: "s3://data", ReadOnly: true}: false,
		{URL: "s3://data/in/../x", ReadOnly: true}: false, {URL: "s3://out/x"}: false, {URL: "s3://out", Profile: "p", Endpoint: "e"}: false,
		{URL: "s3://public", Endpoint: "e", Anonymous: true}: true, {URL: "s3://out", Anonymous: true}: true, {URL: "s3://open"}: false,
		{URL: "s3://open", Endpoint: "e", Anonymous: true}: false, {URL: "s3://other", Anonymous: true}: false,
	} {
		if err := n.MayUse(want); (err == nil) != allowed {
			t.Errorf("%+v: %v", want, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample(f))
	f.Add("namespaces: &a {x: {keys: [*a]}}")
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parse([]byte(text))
		if err != nil {
			return
		}
		for name, n := range c.Namespaces {
			if n.Name() != name || n.open {
				t.Fatalf("namespace %q is not restricted", name)
			}
		}
	})
}

func TestNoSettingLetsAGuestReachTheAPI(t *testing.T) {
	c, err := parse([]byte("private_networks: [0.0.0.0/0, '::/0']"))
	if err != nil {
		t.Fatal(err)
	}
	c.API = netip.MustParseAddrPort("127.0.0.1:5555")
	rules, _ := c.Namespace("any").EgressOf([]string{"*:*"})
	for to, allowed := range map[string]bool{"127.0.0.1:5556": true, "10.0.0.1:5555": true, "127.0.0.1:5555": false, "0.0.0.0:5555": false, "[::ffff:127.0.0.1]:5555": false} {
		if err := rules.Socket("host", netip.MustParseAddrPort(to)); (err == nil) != allowed {
			t.Errorf("%s: %v", to, err)
		}
	}
}
