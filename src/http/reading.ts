/** From a request's bytes to its fingerprint, within the guard's memory. */
import type { ServerResponse } from 'node:http'
import type { Body } from '../fingerprint/request.js'
import { type Hold, SMALL_BYTES } from './budget.js'
import { codingsIn, decode } from './codings.js'
import type { MakeRoom } from './intake.js'

/** `busy` is for a body that got no room. */
export type BodyReading = Body | 'too-large' | 'incomplete' | 'busy'

/** A request, as an adapter translates it. */
export interface GuardedRequest {
  readonly method: string
  /** The path and the query. */
  readonly url: string
  /** Node's response, where there is one. A large answer is then counted until it has left, and not only until it is made. */
  readonly res?: ServerResponse | undefined
  /**
   * The room of a body that was read before its tenant was known.
   * @internal
   */
  readonly hold?: Hold | undefined
  /** By lower-case name. Repeated values are joined by ", ". */
  header(name: string): string | undefined
  /** Called only once the tenant and the key are in order. `makeRoom` is for a body that states no length. */
  body(limit: number, makeRoom: MakeRoom): BodyReading | Promise<BodyReading>
}

export interface Received {
  readonly sent: Body
  /** Without its content codings. */
  readonly body: Body
  /** Of the decoded body, or as near as can be told for a parsed one. */
  readonly size: number
}

export async function receive(
  request: GuardedRequest,
  limit: number,
  hold: Hold,
): Promise<Received | Exclude<BodyReading, Body>> {
  const declared = Number(request.header('content-length')) || 0
  if (declared > limit) return 'too-large'
  if (declared > SMALL_BYTES && !(await hold.ask(declared))) return 'busy'
  const sent = await request.body(limit, (bytes) => hold.ask(bytes))
  if (typeof sent === 'string') return sent
  // A parser before the guard may have decoded it already.
  if (!(sent instanceof Uint8Array)) return { sent, body: sent, size: Math.max(declared, SMALL_BYTES) }
  if (sent.length > limit) return 'too-large'

  const codings = codingsIn(request.header('content-encoding'))
  // A body that does not decode is compared as it came.
  const body = (codings.length > 0 && (await decodeWithin(sent, codings, limit, hold))) || sent
  if (typeof body === 'string') return body
  const held = body === sent ? sent.length : sent.length + body.length
  hold.set(held > SMALL_BYTES ? held : 0)
  return { sent, body, size: body.length }
}

/** Nothing tells how large a body is until it is decoded, so it is tried with more and more room. */
export async function decodeWithin(
  body: Uint8Array,
  codings: readonly string[],
  limit: number,
  hold: Hold,
): Promise<Uint8Array | 'too-large' | 'busy' | undefined> {
  for (let room = body.length > SMALL_BYTES ? 8 * body.length : SMALL_BYTES; ; room *= 8) {
    if (room > SMALL_BYTES && !(await hold.ask(body.length + Math.min(room, limit)))) return 'busy'
    const decoded = await decode(body, codings, Math.min(room, limit))
    if (decoded !== 'too-large' || room >= limit) return decoded
  }
}
