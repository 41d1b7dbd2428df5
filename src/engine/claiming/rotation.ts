/**
 * Where the tenant is a credential, a caller who rotates it looks like a stranger. So each claim leaves a marker, found
 * by key and request alone, that names its tenant. The same key and request under another tenant must not run while
 * that tenant's key is taken.
 */
import { hash } from 'node:crypto'
import { uuidOf } from '../../model/bytes.js'
import { current } from '../../model/claims.js'
import { isOpen, type KeyRecord } from '../../model/record.js'
import { PARTS_MARGIN_MS } from '../../model/states.js'
import type { Marking } from '../storage/markings.js'
import { noteTenant } from '../storage/notes.js'
import type { Records } from '../storage/records.js'
import type { KeyId } from '../storage/store.js'
import { readFenced } from './aliases.js'
import { type Alias, isSameRequest, type WorkRequest } from './request.js'

/** Each holder costs a claim of the same key and request one more read. */
const MOST_BESIDE = 16

type Rotation = NonNullable<WorkRequest['rotation']>

/** Where a marker leads: a tenant that has claimed its key and request. */
interface Holder {
  readonly tenant: string
  readonly isLasting: boolean
  /** The record's key, if it is not the one that the caller sent. */
  readonly key?: string
}

interface Marker extends Holder {
  /** The tenants that observe mode let run the same key and request, although another had it. */
  readonly beside?: readonly Holder[] | undefined
  /** More of them ran than can be listed, so the key counts as taken for as long as the marker lasts. */
  readonly isCrowded?: true
}

/** A marker that this process has written. */
export interface Mark {
  readonly id: KeyId
  readonly marker: Marker
  readonly revision: number | undefined
  readonly lifetime: number
}

/** A claim that is already written, and what is known of its caller. */
interface Rotating {
  readonly own: KeyRecord
  /** The key as the caller sent it. A request that follows a redirect is stored under another. */
  readonly sentKey: string
  readonly isLasting: boolean
  /** The caller's other stored names. Whether a key under one of them goes first has been decided already. */
  readonly aliases: readonly Alias[]
}

/** The rules that name a claim's marker. A record that is claimed again may have kept earlier ones than its request's. */
export function markingOf(own: KeyRecord, request: WorkRequest): Marking {
  return own.rules ?? { naming: request.rules?.naming ?? '' }
}

/** Marks a claim. If another tenant has the same key and request, there is no mark. */
export async function mark(records: Records, claim: Rotating, account: string): Promise<Mark | 'taken' | undefined> {
  const { own, sentKey } = claim
  const id = markerId(account, sentKey, own.fingerprint)
  const lifetime = markerLife(own)
  let marker: Marker = holderOf(claim)
  let expected: number | undefined
  for (;;) {
    // Even our own marker is written again, so that a rival who saw our key released cannot take it over.
    const seen = await records.writeNote(id, marker, lifetime, expected)
    if (seen.written) return { id, marker, revision: seen.revision, lifetime }
    if (seen.value?.isCrowded) return 'taken'
    const rivals = (await rivalsIn(records, claim, seen.value)).filter(
      ({ record }) => record.fingerprint === own.fingerprint,
    )
    if (rivals.length > 0) return rivals.every(({ holder }) => areTwoCallers(claim, holder)) ? undefined : 'taken'
    // A late result can still complete the key of a tenant that ran beside the first.
    marker = { ...holderOf(claim), beside: seen.value?.beside }
    expected = seen.revision
  }
}

/** Adds a claim that observe mode lets run to the marker of the tenant that had its key and request first. */
export async function markBeside(
  records: Records,
  own: KeyRecord,
  request: WorkRequest,
  { isLasting, accountUnder }: Rotation,
): Promise<void> {
  const sentKey = request.sentKey ?? request.key
  const id = markerId(accountUnder(markingOf(own, request).naming), sentKey, own.fingerprint)
  const holder = holderOf({ own, sentKey, isLasting })
  let seen = await records.readNote<Marker>(id)
  for (;;) {
    const marker = seen.value ? withHolder(seen.value, holder) : holder
    const result = await records.writeNote<Marker>(id, marker, markerLife(own), seen.revision)
    if (result.written) return
    seen = result
  }
}

function holderOf({ own, sentKey, isLasting }: Omit<Rotating, 'aliases'>): Holder {
  return { tenant: own.tenant, isLasting, ...(own.key !== sentKey && { key: own.key }) }
}

function withHolder(marker: Marker, holder: Holder): Marker {
  const { beside = [] } = marker
  if ([marker, ...beside].some(({ tenant, key }) => tenant === holder.tenant && key === holder.key)) return marker
  return beside.length < MOST_BESIDE ? { ...marker, beside: [...beside, holder] } : { ...marker, isCrowded: true }
}

/**
 * Whether another tenant marked the same key and request under other settings, which gave its marker another name.
 * The claim must be marked first: then of two requests that race under two settings, at least one sees the other.
 */
export async function isTakenUnder(
  records: Records,
  claim: Rotating,
  request: WorkRequest,
  { accountUnder }: Rotation,
  markings: readonly Marking[],
): Promise<boolean> {
  const ownAccount = accountUnder(markingOf(claim.own, request).naming)
  for (const { naming, ignore, headers } of markings) await request.prepareFor?.(ignore && { naming, ignore, headers })
  const looks = markings.flatMap(({ naming, ignore, headers }) => {
    const account = accountUnder(naming)
    const others = request.fingerprintsUnder?.(ignore && { naming, ignore, headers }) ?? []
    const fingerprints = [...new Set(others.length > 0 ? others : [request.fingerprint])]
    return fingerprints
      .filter((fingerprint) => account !== ownAccount || fingerprint !== claim.own.fingerprint)
      .map(async (fingerprint) => {
        const { value: marker } = await records.readNote<Marker>(markerId(account, claim.sentKey, fingerprint))
        if (marker?.isCrowded) return true
        return (await rivalsIn(records, claim, marker)).some(({ holder, record }) => {
          // Under another naming, the same account text can stand for another account.
          const isSameAccount = !record.rules || record.rules.naming === naming
          return !areTwoCallers(claim, holder) && isSameAccount && isSameRequest(request, record)
        })
      })
  })
  return (await Promise.all(looks)).some(Boolean)
}

/** Where a stored key has its marker, if it has one. Its account is read from its tenant's stored name. */
export function markerOf(record: KeyRecord, sentKey: string): KeyId {
  return markerId(accountIn(record), sentKey, record.fingerprint)
}

export function accountIn({ tenant, rules }: KeyRecord): string {
  if (rules?.naming === '') return ''
  const parts = tenant.replace(/^[^|]*(\|@[^|]*)?/, '')
  return parts.replace(/(\|host=[^|]+?)\.?(:443|:80|:)?(?=\||$)/, '$1')
}

function markerLife(own: KeyRecord): number {
  return isOpen(own) ? (own.attempt?.terms.retentionMs ?? 0) + PARTS_MARGIN_MS : own.expiresAt - own.writtenAt
}

function markerId(account: string, key: string, fingerprint: string): KeyId {
  const name = hash('sha256', JSON.stringify([account, key, fingerprint]))
  // The stores keep a UUID in half the room of other text.
  return { tenant: noteTenant('marker'), key: uuidOf(name.slice(0, 32)) }
}

/** The keys that a marker leads to, if they are taken and are not the caller's own. */
async function rivalsIn(
  records: Records,
  claim: Rotating,
  marker: Marker | undefined,
): Promise<{ holder: Holder; record: KeyRecord }[]> {
  const rivals = []
  for (const holder of marker ? [marker, ...(marker.beside ?? [])] : []) {
    const record = await otherKeyOf(records, claim, holder)
    // Of two keys that verdicts have freed, the first holder's may run. Otherwise each would stop the other for good.
    const isReserved = record?.pinned && (holder === marker || !claim.own.pinned)
    if (record && (record.state !== 'released' || isReserved)) rivals.push({ holder, record })
  }
  return rivals
}

/** The holder's record, unless it is the caller's own. */
async function otherKeyOf(records: Records, claim: Rotating, holder: Holder): Promise<KeyRecord | undefined> {
  const { own, sentKey, aliases } = claim
  const isCallers = [own, ...aliases].some(({ tenant }) => tenant === holder.tenant)
  // The record of a request that followed a redirect can outlive the redirect's, and then only its marker leads to it.
  const hasLostRedirect = holder.key !== undefined && own.key === sentKey
  if (isCallers && !hasLostRedirect) return undefined
  return current(await readFenced(records, { tenant: holder.tenant, key: holder.key ?? sentKey }))
}

function areTwoCallers(claim: Rotating, holder: Holder): boolean {
  return claim.isLasting && holder.isLasting
}

/** A marker is written to outlast its key's retention. Once the key is to expire much sooner, it need not. */
export async function shorten(
  records: Records,
  { id, marker, revision, lifetime }: Mark,
  own: KeyRecord,
): Promise<void> {
  if (!marker.beside && markerLife(own) < lifetime / 2) await records.writeNote(id, marker, markerLife(own), revision)
}
