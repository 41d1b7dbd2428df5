/**
 * Calls to the admin API, with a token that lasts as long as the tab. Every way in which a call can fail becomes an
 * `ApiError`, in words for an operator.
 */

import type { KeyJson } from '../../present.js'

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

/** Gets an `accepted` event whenever the server has said whose token this is. */
export const session = new EventTarget()

export function accept(accepted: Operator): void {
  operator = accepted
  session.dispatchEvent(new Event('accepted'))
}

export function mayChange(): boolean {
  return operator?.readOnly === false
}

export type Query = Readonly<Record<string, string | null | undefined>>

export interface Page {
  readonly now: string
  readonly keys: readonly KeyJson[]
  readonly unreadable: readonly KeyName[]
  readonly next: string | null
}

export type KeyName = Pick<KeyJson, 'tenant' | 'key'>

export class ApiError extends Error {
  constructor(
    readonly code: string,
    message: string,
    /** The key as it is now, if a change to it was refused. */
    readonly key?: KeyJson,
  ) {
    super(message)
  }

  /** Whether the change that was asked for may have been saved all the same. */
  get leavesDoubt(): boolean {
    return ['unreachable', 'no-answer', 'proxy', 'store-unavailable'].includes(this.code)
  }
}

const SLOW_MS = 3000
const PATIENCE_SECONDS = 20

/** Gets a `slow` event when a read has gone unanswered for a while. */
export const reads = new EventTarget()

export function get<Reply>(path: string, query: Query, signal: AbortSignal): Promise<Reply> {
  const slow = setTimeout(() => reads.dispatchEvent(new Event('slow')), SLOW_MS)
  return call<Reply>(`${path}?${paramsOf(query)}`, {}, signal).finally(() => clearTimeout(slow))
}

export function post<Reply>(path: string, body: object): Promise<Reply> {
  return call(path, { method: 'POST', body: JSON.stringify(body) })
}

/** Leaves out what is blank. */
export function paramsOf(query: Query): URLSearchParams {
  return new URLSearchParams(Object.entries(query).filter((entry): entry is [string, string] => Boolean(entry[1])))
}

export function nameOf({ tenant, key }: KeyName): string {
  return JSON.stringify([tenant, key])
}

async function call<Reply>(path: string, init: RequestInit, cancelled?: AbortSignal): Promise<Reply> {
  // No token has other characters, and `fetch` would fail on some of them as it does on a dead server.
  if (!/^[!-~]+$/.test(token() ?? '')) throw tokenError()
  const patience = new AbortController()
  const timer = setTimeout(() => patience.abort(), PATIENCE_SECONDS * 1000)
  const signal = cancelled ? AbortSignal.any([patience.signal, cancelled]) : patience.signal
  const headers = { authorization: `Bearer ${token()}`, 'content-type': 'application/json' }
  let response: Response
  let text: string
  try {
    response = await fetch(`api/${path}`, { ...init, headers, signal, redirect: 'manual' })
    text = await response.text()
  } catch {
    throw patience.signal.aborted
      ? new ApiError('no-answer', `The console’s server has not answered in ${PATIENCE_SECONDS} seconds.`)
      : new ApiError('unreachable', 'The console’s server cannot be reached. Check that it is running.')
  } finally {
    clearTimeout(timer)
  }
  return replyIn(response, text)
}

function replyIn<Reply>(response: Response, text: string): Reply {
  let reply: Reply & { code?: unknown; message: string; key?: KeyJson }
  try {
    reply = JSON.parse(text)
  } catch {
    throw proxyError(response)
  }
  if (response.ok) return reply
  if (typeof reply?.code !== 'string') throw proxyError(response)
  throw reply.code === 'token' ? tokenError() : new ApiError(reply.code, reply.message, reply.key)
}

export const SIGN_IN_AGAIN = 'The server does not accept your token. Sign in again.'

function tokenError(): ApiError {
  return new ApiError('token', SIGN_IN_AGAIN)
}

function proxyError({ status }: Response): ApiError {
  // A redirect that is not followed has the status 0.
  const advice =
    status >= 500 ? 'Check that the server is running.' : 'If the proxy has signed you out, reload the page.'
  return new ApiError(
    'proxy',
    `A proxy answered ${status || 'with a redirect'} in place of the console’s server. ${advice}`,
  )
}
