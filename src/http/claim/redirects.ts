/**
 * A 307 or 308 asks the caller to send the same request, with the same key, somewhere else. It may come after work, so
 * it completes its key like any other answer. The request that follows it is guarded under a key of its own, as is one
 * that reused a key in observe mode.
 */

import type { Decision } from '../../engine/claiming/decider.js'
import { isSameRequest, preparation, type WorkRequest } from '../../engine/claiming/request.js'
import type { HeaderOf } from '../../engine/claiming/tenant-names.js'
import type { Engine } from '../../engine/engine.js'
import { DERIVED } from '../../engine/storage/markers.js'
import { UnreadableRecordError } from '../../engine/storage/store.js'
import { sha256 } from '../../fingerprint/canonical.js'
import type { KeyRecord } from '../../model/record.js'
import { MARKS, type StoredResponse, statusIn, unpackResponse } from '../response.js'

/** Stands for the request's own host when a relative `Location` is read. */
const NO_HOST = 'host.invalid'

const MOST_HOPS = 5

/** Where a stored redirect sends its request. */
interface Hop {
  readonly fingerprint: string
  /** Set if only the host changes, which a fingerprint does not show. */
  readonly origin: string | undefined
}

/** The hosts that a caller may have sent its request to. A proxy in front may have put its own in `Host`. */
export type Hosts = readonly (string | undefined)[]

export function hostsOf(header: HeaderOf): Hosts {
  return [header('host'), header('x-forwarded-host')?.split(',')[0]]
}

/** What is stored with a response that sends its request on, so that the request which follows it can be known. */
export function redirectMarks(
  { status, headers }: StoredResponse,
  url: string,
  hosts: Hosts,
  fingerprintAt: (url: string) => string,
): Record<string, string> | undefined {
  const { location } = headers
  if (!keepsRequest(status) || typeof location !== 'string') return undefined
  const base = `http://${NO_HOST}${url}`
  if (!URL.canParse(location, base)) return undefined
  const { pathname, search, host, origin, protocol } = new URL(location, base)
  const fingerprint = fingerprintAt(pathname + search)
  const isElsewhere = /^https?:$/.test(protocol) && host !== NO_HOST && !isSentTo(origin, hosts)
  const isMove = isElsewhere && fingerprint === fingerprintAt(url)
  return { [MARKS.follow]: fingerprint, ...(isMove && { [MARKS.moved]: origin }) }
}

/** The key for a request that follows the redirects which began with `first`. Undefined if it follows none. */
async function keyAfterRedirects(
  engine: Engine,
  request: WorkRequest,
  hosts: Hosts,
  first: KeyRecord,
): Promise<string | undefined> {
  let record: KeyRecord | undefined = first
  for (let hops = 0; hops < MOST_HOPS && record?.state === 'completed' && record.payload; hops++) {
    const hop = await hopAfter(engine, record, record.payload)
    if (!hop) return undefined
    const { fingerprint, origin } = hop
    await preparation(request, record)
    await preparation(request, { fingerprint, rules: record.rules })
    // A retry of the request that was redirected gets that redirect.
    if (!origin && isSameRequest(request, record)) return undefined
    const key = keyOfHop(request.key, hop)
    if (isSameRequest(request, { fingerprint, rules: record.rules }) && (!origin || isSentTo(origin, hosts))) return key
    record = (await engine.peek({ tenant: request.tenant, key })) ?? (await engine.peek({ tenant: record.tenant, key }))
  }
  return undefined
}

/** The record of the last request that has followed this one's redirects. It is `first` itself if none has. */
export async function lastAfterRedirects(engine: Engine, first: KeyRecord): Promise<KeyRecord> {
  let record = first
  for (let hops = 0; hops < MOST_HOPS && record.state === 'completed' && record.payload; hops++) {
    const hop = await hopAfter(engine, record, record.payload)
    const next = hop && (await engine.peek({ tenant: first.tenant, key: keyOfHop(first.key, hop) }))
    if (!next) break
    record = next
  }
  return record
}

/** A key for a request that came with another's. */
function derivedKey(key: string, target: string): string {
  return `${key.slice(0, 200).toWellFormed()}${DERIVED}${sha256(`${target} ${key}`).slice(0, 32)}`
}

function keyOfHop(key: string, { origin, fingerprint }: Hop): string {
  return derivedKey(key, origin ? `${origin} ${fingerprint}` : fingerprint)
}

function isRedirect(engine: Engine, record: KeyRecord): boolean {
  const beginning = engine.payloads.beginningOf(record)
  return beginning !== undefined && keepsRequest(statusIn(beginning))
}

function keepsRequest(status: number | undefined): boolean {
  return status === 307 || status === 308
}

function isSentTo(origin: string, hosts: Hosts): boolean {
  const { protocol, href } = new URL(origin)
  return hosts.some((host) => {
    const sentTo = `${protocol}//${host?.trim() ?? ''}`
    return URL.canParse(sentTo) && new URL(sentTo).href === href
  })
}

/** No response but a redirect is loaded. */
async function hopAfter(engine: Engine, record: KeyRecord, payload: Uint8Array): Promise<Hop | undefined> {
  if (!isRedirect(engine, record)) return undefined
  try {
    const packed = await engine.payloads.locate(record, payload).load()
    const headers = packed ? unpackResponse(packed).headers : {}
    const fingerprint = headers[MARKS.follow]
    return typeof fingerprint === 'string' ? { fingerprint, origin: headers[MARKS.moved]?.toString() } : undefined
  } catch (error) {
    if (error instanceof UnreadableRecordError) return undefined
    throw error
  }
}

/** Whether the record that stands in a request's way may not be the one that answers it. */
export function mayHaveOtherKey(engine: Engine, decision: Decision): decision is Decision & { record: KeyRecord } {
  if (decision.kind === 'different-request') return decision.record.pinned || isRedirect(engine, decision.record)
  // After a redirect that changes only the host, the request that follows looks like a retry.
  return decision.kind === 'completed' && isRedirect(engine, decision.record)
}

/** Asks again under the request's own key, if it follows a redirect or once reused its key. Else `first` stands. */
export async function claimOtherKey<Client>(
  engine: Engine<Client>,
  hosts: Hosts,
  request: WorkRequest,
  first: Decision<Client>,
): Promise<Decision<Client>> {
  const sentKey = request.sentKey ?? request.key
  let asked = request
  let decision = first
  for (let hops = 0; hops < MOST_HOPS && mayHaveOtherKey(engine, decision); hops++) {
    const { kind, record } = decision
    let key: string | undefined
    try {
      key = await keyAfterRedirects(engine, request, hosts, record)
      if (kind === 'different-request' && record.pinned) key ??= await keyOfEarlierReuse(engine, asked, record)
    } catch {
      return { kind: 'unavailable' }
    }
    if (key === undefined) break
    asked = { ...request, key, sentKey }
    decision = await engine.decide(asked)
  }
  return decision
}

/**
 * In observe mode, a request runs although `first` has its key. It is recorded under a key of its own, because a retry
 * that heard "this key is reused" would be sent again under a new key.
 */
export async function keyOfReuse(request: WorkRequest, first: KeyRecord): Promise<string> {
  await preparation(request, first)
  // The first record's rules never change, while the route's may.
  const [fingerprint = request.fingerprint] = request.fingerprintsUnder?.(first.rules) ?? []
  return derivedKey(first.key, `reused ${fingerprint}`)
}

/** Undefined unless this very request once ran under the key that `first` has. */
async function keyOfEarlierReuse(engine: Engine, request: WorkRequest, first: KeyRecord): Promise<string | undefined> {
  const key = await keyOfReuse(request, first)
  for (const tenant of new Set([request.tenant, first.tenant])) {
    const own = await engine.peek({ tenant, key })
    if (own && (own.state !== 'released' || own.pinned)) return key
  }
  return undefined
}
