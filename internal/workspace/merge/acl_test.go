package merge_test

import (
	"strings"
	"testing"

	"wsfs/internal/base/acl"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

func TestAnACLMergesWithAChmod(t *testing.T) {
	const base = "write a 1; acl a u::rw,u:5:rw,g::-,m::r,o::-"
	w := forked(t, base, "acl a u::rw,u:6:rw,g::-,m::r,o::-", "chmod a 660")
	w.merge("from", "into")
	w.walk("into", func(_ string, n vfs.Inode, _ string, xattrs []vfs.Xattr) {
		if got := must(acl.Parse(xattrs[0].Value)).String(); got != "user::rw-,user:6:rw-,group::---,mask::rw-,other::---" || n.Mode&0o777 != 0o660 {
			t.Errorf("it has the mode %o and the ACL %s", n.Mode, got)
		}
	})
	w = forked(t, base, "acl a u::rw,u:6:rw,g::-,m::r,o::-", "acl a u::rw,u:7:rw,g::-,m::r,o::-")
	if _, err := w.try("from", "into", snapshot.MergeOptions{}); !isConflict(err) {
		t.Errorf("two new ACLs gave %v", err)
	}
}

func TestWhiteoutsMerge(t *testing.T) {
	w := forked(t, "write a 1; write b 2", "whiteout a c; ln a d", "whiteout b e")
	w.merge("from", "into")
	var whiteouts []string
	w.walk("into", func(at string, n vfs.Inode, _ string, _ []vfs.Xattr) {
		if n.IsWhiteout() {
			whiteouts = append(whiteouts, at)
		}
	})
	if got := strings.Join(whiteouts, " "); got != "a b d" {
		t.Errorf("the whiteouts are %s", got)
	}
	w.expect("into", "a= b= c=1 d==a e=2")
	w.expectSound()
}
