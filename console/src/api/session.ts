import { Store } from "../store";
import { tell } from "../ui/toast";
import { call, get, hasCode, proof, refused } from "./http";
import type { Session } from "./types";

/** `why` is set if the user did not ask to be signed out. Until the daemon has answered, neither member is. */
export const session = new Store<{ user?: Session; signedOut?: { why?: string } }>({});

/** A page serves one session. The next gets a reload, so that it sees nothing that was loaded before. */
let used = false;

function begin(user: Session): void {
  if (used) location.reload();
  else session.set({ user });
  used = true;
}

/** A daemon without keys needs neither member. */
export async function signIn(credentials: { key?: string; code?: string }): Promise<void> {
  const user = await call<Session & { proof: string }>("POST", "/session", credentials);
  proof.set(user.proof);
  begin(user);
}

export async function signOut(): Promise<void> {
  await call("DELETE", "/session");
  proof.set("");
  location.reload();
}

function showSignIn(why?: string): void {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  session.set({ signedOut: { why } });
}

function codeInAddress(): string | null {
  return new URLSearchParams(location.hash.slice(1)).get("code");
}

/** Another tab has signed in or out. This one goes on undisturbed if the user is still the same. */
async function followOtherTab(): Promise<void> {
  const before = session.value.user;
  const now = proof.get() ? await get<Session>("/session").catch(() => undefined) : undefined;
  if (!now || now.name !== before?.name || now.namespace !== before.namespace) location.reload();
}

/** Signs in with the code in the page's address, or else goes on with the session that the browser has. */
export async function restoreSession(): Promise<void> {
  refused.subscribe(() => showSignIn("Your session has ended."));
  addEventListener("storage", ({ key }) => key === "proof" && followOtherTab());
  addEventListener("hashchange", () => codeInAddress() && location.reload()); // a link was pasted into this tab

  const code = codeInAddress();
  let badLink: string | undefined;
  if (code) {
    history.replaceState(null, "", location.pathname + location.search);
    try {
      return await signIn({ code });
    } catch (error) {
      badLink = (error as Error).message;
    }
  }
  if (!proof.get()) return showSignIn(badLink);
  try {
    begin(await get<Session>("/session"));
    if (badLink) tell(`You are still signed in as before: ${badLink}`, "warn");
  } catch (error) {
    if (badLink || !hasCode(error, "unauthorized")) showSignIn(badLink ?? (error as Error).message);
  }
}
