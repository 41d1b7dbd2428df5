/** Who is signed in. The token lasts as long as the tab. */

export interface Operator {
  /** Null for the shared token, whose holders type their names. */
  readonly name: string | null
  readonly readOnly: boolean
}

const TOKEN = 'unavez-token'

let operator: Operator | undefined

export function token(): string | null {
  return sessionStorage.getItem(TOKEN)
}

export function useToken(given: string | null): void {
  operator = undefined
  if (given === null) sessionStorage.removeItem(TOKEN)
  else sessionStorage.setItem(TOKEN, given.trim().replace(/^bearer\s+/i, ''))
}

/** Undefined until the server has accepted the token. */
export function signedIn(): Operator | undefined {
  return operator
}

export function accept(accepted: Operator): void {
  operator = accepted
}

export function mayChange(): boolean {
  return operator?.readOnly === false
}
