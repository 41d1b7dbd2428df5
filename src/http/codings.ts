/** Content codings: the same body, compressed in one way or another. */
import { promisify } from 'node:util'
import { brotliDecompress, unzip } from 'node:zlib'
import { type MakeRoom, SMALL_BYTES } from './memory/collector.js'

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

/** Nothing tells how large a body is until it is decoded, so it is tried with more and more room. */
export async function decodeWithin(
  body: Uint8Array,
  codings: readonly string[],
  limit: number,
  makeRoom: MakeRoom,
): Promise<Uint8Array | 'too-large' | 'busy' | undefined> {
  for (let room = body.length > SMALL_BYTES ? 8 * body.length : SMALL_BYTES; ; room *= 8) {
    if (room > SMALL_BYTES && !(await makeRoom(body.length + Math.min(room, limit)))) return 'busy'
    const decoded = await decode(body, codings, Math.min(room, limit))
    if (decoded !== 'too-large' || room >= limit) return decoded
  }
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
