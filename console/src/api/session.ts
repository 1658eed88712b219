import { Store } from "../store";
import { call, get, hasCode, proof, refused } from "./http";
import type { Session } from "./types";

/** `why` is set if the user did not ask to be signed out. Until the daemon has answered, neither member is. */
export const session = new Store<{ user?: Session; signedOut?: { why?: string } }>({});

/** A daemon without keys needs neither member. */
export async function signIn(credentials: { key?: string; code?: string }): Promise<void> {
  proof.set("");
  const user = await call<Session & { proof: string }>("POST", "/session", credentials);
  proof.set(user.proof);
  session.set({ user });
}

export async function signOut(): Promise<void> {
  await call("DELETE", "/session");
  proof.set("");
  location.reload(); // and so forget all that was loaded
}

function showSignIn(why?: string): void {
  session.set({ signedOut: { why } });
}

/** Signs in with the code in the page's address, or else goes on with the session that the browser has. */
export function restoreSession(): void {
  refused.subscribe(() => {
    proof.set("");
    showSignIn("Your session has ended.");
  });
  // Another tab has signed in or out, perhaps as someone else.
  addEventListener("storage", ({ key, newValue }) => key === "proof" && newValue && location.reload());

  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code) {
    history.replaceState(null, "", location.pathname + location.search);
    signIn({ code }).catch((error) => showSignIn(error.message));
  } else if (proof.get()) {
    get<Session>("/session").then(
      (user) => session.set({ user }),
      (error) => hasCode(error, "unauthorized") || showSignIn(error.message),
    );
  } else {
    showSignIn();
  }
}
