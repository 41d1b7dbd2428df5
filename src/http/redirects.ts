/**
 * A 307 or 308 asks the caller to send the same request, with the same key, somewhere else. It may come after work, so
 * it completes its key like any other answer. The request that follows it is guarded under a key of its own.
 */
import type { Engine } from '../core/engine/engine.js'
import { isSameRequest, preparation, type WorkRequest } from '../core/engine/request.js'
import type { KeyRecord } from '../core/model/record.js'
import { UnreadableRecordError } from '../core/storage/errors.js'
import { sha256 } from '../fingerprint/hash.js'
import { MARKS, type StoredResponse, statusIn, unpackResponse } from './response.js'

const MOST_HOPS = 5

/** The path and query that a response sends its request on to, if it does. */
export function redirectOf({ status, headers }: StoredResponse, url: string): string | undefined {
  if (!keepsRequest(status) || typeof headers.location !== 'string') return undefined
  const base = `http://host${url}`
  if (!URL.canParse(headers.location, base)) return undefined
  const { pathname, search } = new URL(headers.location, base)
  return pathname + search
}

/** The key for a request that follows the redirects which began with `first`. Undefined if it follows none. */
export async function keyAfterRedirects(
  engine: Engine,
  request: WorkRequest,
  first: KeyRecord,
): Promise<string | undefined> {
  let record: KeyRecord | undefined = first
  for (let hops = 0; hops < MOST_HOPS && record?.state === 'completed' && record.payload; hops++) {
    const fingerprint = await followerOf(engine, record, record.payload)
    if (typeof fingerprint !== 'string') return undefined
    // No built-in profile lets a caller's key have an arrow.
    const key: string = `${request.key.slice(0, 200).toWellFormed()} → ${sha256(`${fingerprint} ${request.key}`).slice(0, 32)}`
    await preparation(request, { fingerprint, rules: record.rules })
    if (isSameRequest(request, { fingerprint, rules: record.rules })) return key
    record = (await engine.peek({ tenant: request.tenant, key })) ?? (await engine.peek({ tenant: record.tenant, key }))
  }
  return undefined
}

function keepsRequest(status: number | undefined): boolean {
  return status === 307 || status === 308
}

/** The fingerprint of the request that a stored redirect asks for. No other response is loaded. */
async function followerOf(engine: Engine, record: KeyRecord, payload: Uint8Array): Promise<unknown> {
  try {
    const stored = engine.locate(record, payload)
    const packed = keepsRequest(statusIn(stored.beginning)) && (await stored.load())
    return packed && unpackResponse(packed).headers[MARKS.follow]
  } catch (error) {
    if (error instanceof UnreadableRecordError) return undefined
    throw error
  }
}
