/** From a request's bytes to its fingerprint, within the guard's memory. */

import { promisify } from 'node:util'
import { brotliDecompress, unzip } from 'node:zlib'
import { type Hold, SMALL_BYTES } from '../../engine/semaphore.js'
import type { Body } from '../../fingerprint/request.js'
import type { BodyReading, GuardedRequest } from '../request.js'

export interface Received {
  readonly sent: Body
  /** Without its content codings. */
  readonly body: Body
  /** Of the decoded body, or as near as can be told for a parsed one. */
  readonly size: number
}

type Receipt = Received | Exclude<BodyReading, Body>

/** The usual body is small, plain and already here. It takes no promise, since each costs every request. */
export function receive(
  request: GuardedRequest,
  limit: number,
  hold: Hold,
  runsAnyway: boolean,
): Receipt | Promise<Receipt> {
  const declared = Number(request.header('content-length')) || 0
  if (declared > limit) return 'too-large'
  const sent =
    declared > SMALL_BYTES
      ? readWithRoom(request, declared, limit, hold, runsAnyway)
      : read(request, limit, hold, runsAnyway)
  return sent instanceof Promise
    ? sent.then((arrived) => examine(request, arrived, declared, limit, hold))
    : examine(request, sent, declared, limit, hold)
}

function read(
  request: GuardedRequest,
  limit: number,
  hold: Hold,
  runsAnyway: boolean,
): BodyReading | Promise<BodyReading> {
  return request.body(limit, (bytes) => hold.ask(bytes), runsAnyway)
}

async function readWithRoom(
  request: GuardedRequest,
  declared: number,
  limit: number,
  hold: Hold,
  runsAnyway: boolean,
): Promise<BodyReading> {
  return (await hold.ask(declared)) ? read(request, limit, hold, runsAnyway) : 'busy'
}

function examine(
  request: GuardedRequest,
  sent: BodyReading,
  declared: number,
  limit: number,
  hold: Hold,
): Receipt | Promise<Receipt> {
  if (typeof sent === 'string') return sent
  // A parser before the guard may have decoded it already.
  if (!(sent instanceof Uint8Array)) return { sent, body: sent, size: Math.max(declared, SMALL_BYTES) }
  if (sent.length > limit) return 'too-large'
  const codings = codingsIn(request.header('content-encoding'))
  if (codings.length === 0) return kept(sent, sent, hold)
  // A body that does not decode is compared as it came.
  return decodeWithin(sent, codings, limit, hold).then((body = sent) =>
    typeof body === 'string' ? body : kept(sent, body, hold),
  )
}

function kept(sent: Uint8Array, body: Uint8Array, hold: Hold): Received {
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

const DECODERS: Readonly<Record<string, (body: Uint8Array, options: { maxOutputLength: number }) => Promise<Buffer>>> =
  {
    gzip: promisify(unzip),
    'x-gzip': promisify(unzip),
    deflate: promisify(unzip),
    br: promisify(brotliDecompress),
  }

/** In the order in which they were applied. */
export function codingsIn(contentEncoding: string | string[] | undefined): string[] {
  if (contentEncoding === undefined) return []
  const names = `${contentEncoding}`.toLowerCase().split(',')
  return names.map((name) => name.trim()).filter((name) => name && name !== 'identity')
}

/** Undefined for a coding that is not known, or a body that is not in it. */
export async function decode(
  body: Uint8Array,
  codings: readonly string[],
  limit: number,
): Promise<Uint8Array | 'too-large' | undefined> {
  // Nobody compresses more often than this, and each pass can cost as much as the limit.
  if (codings.length > 3) return undefined
  let decoded = body
  for (const coding of codings.toReversed()) {
    const decoder = Object.hasOwn(DECODERS, coding) ? DECODERS[coding] : undefined
    if (!decoder) return undefined
    try {
      decoded = await decoder(decoded, { maxOutputLength: Math.max(limit, 1) })
    } catch (error) {
      return (error as NodeJS.ErrnoException).code === 'ERR_BUFFER_TOO_LARGE' ? 'too-large' : undefined
    }
  }
  return decoded
}

export function accepts(acceptEncoding: string, coding: string): boolean {
  const weights = new Map(
    acceptEncoding.split(',').map((entry) => {
      const [name = '', weight = 'q=1'] = entry.toLowerCase().split(';')
      return [name.trim(), Number(weight.split('=')[1])]
    }),
  )
  return (weights.get(coding) ?? weights.get('*') ?? 0) > 0
}
