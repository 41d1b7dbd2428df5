/**
 * Where the tenant is a credential, a caller who rotates it looks like a stranger. So each claim leaves a marker, found
 * by key and request alone, that names its tenant. The same key and request under another tenant must not run while
 * that tenant's key is taken.
 */
import { readFenced } from '../../engine/claiming/aliases.js'
import type { Namings } from '../../engine/claiming/namings.js'
import { type Alias, type Clearance, isSameRequest, type WrittenClaim } from '../../engine/claiming/request.js'
import { accountOf, type HeaderOf } from '../../engine/claiming/tenant-names.js'
import type { Engine } from '../../engine/engine.js'
import { lifetimeBeside, markerId, markerOf } from '../../engine/storage/markers.js'
import type { Records } from '../../engine/storage/records.js'
import type { KeyId } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import type { KeyRecord } from '../../model/record.js'
import type { Settings } from '../settings.js'
import { Strangers } from './strangers.js'

/** Each holder costs a claim of the same key and request one more read. */
const MOST_BESIDE = 16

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

/** The settings that a marker's name depends on. Version 0.1.0 did not store what it ignored. */
interface Marking {
  readonly naming: string
  readonly ignore?: readonly string[]
  readonly headers?: readonly string[] | undefined
}

/** A claim that is already written, and what is known of its caller. */
interface Claim {
  readonly own: KeyRecord
  /** The key as the caller sent it. A request that follows a redirect is stored under another. */
  readonly sentKey: string
  readonly isLasting: boolean
  readonly aliases: readonly Alias[]
}

/** A marker that this process has written. */
interface Mark {
  readonly marker: Marker
  readonly revision: number | undefined
  readonly fence: number | undefined
}

/** Undefined where no tenant is, or was, a credential. */
export function markersFor({ tenant, previousTenants }: Settings, engine: Engine): Markers | undefined {
  if (tenant.kind === 'api-key') return new Markers(engine)
  return previousTenants.some(({ kind }) => kind === 'api-key') ? new Markers(engine, true) : undefined
}

export class Markers {
  private readonly records: Records
  private readonly namings: Namings
  private readonly strangers: Strangers

  /** With `isLasting`, this gateway's tenants are no credentials, but the store may hold keys of tenants that were. */
  constructor(
    { tools, namings }: Engine,
    private readonly isLasting = false,
  ) {
    this.records = tools.records
    this.namings = namings
    this.strangers = new Strangers(tools.records, tools.payloads)
  }

  /** Marks a claim, and says whether another tenant has the same key and request. */
  async afterClaim(written: WrittenClaim, header: HeaderOf): Promise<Clearance> {
    const { request, record: own, aliases } = written
    const claim = { own, sentKey: request.sentKey ?? request.key, isLasting: this.isLasting, aliases }
    // A record that is claimed again may have kept earlier rules than its request's.
    const marking = own.rules ?? { naming: request.rules?.naming ?? '' }
    const id = markerId(accountOf(marking.naming, header), claim.sentKey, own.fingerprint)

    const mark = await this.mark(id, claim)
    let isTaken = mark === 'taken'
    if (mark !== 'taken') {
      // The marker goes first, so of two requests that race under two markings, at least one sees the other.
      const { markings } = await this.namings.at(mark?.fence, entryOf(marking))
      isTaken = await this.isTakenUnder(markings.map(markingIn), id, claim, written, header)
    }
    if (isTaken && request.observed) {
      await this.markBeside(id, claim)
      return { isTaken }
    }
    return {
      isTaken,
      seal: this.isLasting ? undefined : (ending, reception) => this.strangers.seal(own, ending, reception),
      onSaved: mark && mark !== 'taken' ? (saved) => this.shorten(id, mark, own, saved) : undefined,
    }
  }

  /** Gives a key that has no marker the one that it would have got when it was claimed. */
  async markStored(own: KeyRecord, naming: string): Promise<void> {
    await this.namings.add(entryOf({ naming }))
    await this.mark(markerOf(own, own.key), { own, sentKey: own.key, isLasting: false, aliases: [] })
  }

  /** Undefined if the marker is left to another caller, who cannot be this one. */
  private async mark(id: KeyId, claim: Claim): Promise<Mark | 'taken' | undefined> {
    const { own } = claim
    let marker: Marker = holderOf(claim)
    let expected: number | undefined
    for (;;) {
      // Even our own marker is written again, so that a rival who saw our key released cannot take it over.
      const seen = await this.records.writeNote(id, marker, lifetimeBeside(own), expected)
      if (seen.written) return { marker, revision: seen.revision, fence: seen.fence }
      if (seen.value?.isCrowded) return 'taken'
      const rivals = (await this.rivalsIn(seen.value, claim)).filter(
        ({ record }) => record.fingerprint === own.fingerprint,
      )
      if (rivals.length > 0) return rivals.every(({ holder }) => areTwoCallers(claim, holder)) ? undefined : 'taken'
      // A late result can still complete the key of a tenant that ran beside the first.
      marker = { ...holderOf(claim), beside: seen.value?.beside }
      expected = seen.revision
    }
  }

  /** The first holder's key may yet be freed, so a claim that observe mode lets run joins its marker. */
  private async markBeside(id: KeyId, claim: Claim): Promise<void> {
    const holder = holderOf(claim)
    let seen = await this.records.readNote<Marker>(id)
    for (;;) {
      const marker = seen.value ? withHolder(seen.value, holder) : holder
      const result = await this.records.writeNote<Marker>(id, marker, lifetimeBeside(claim.own), seen.revision)
      if (result.written) return
      seen = result
    }
  }

  /** Whether another tenant marked the same key and request under other settings, which gave its marker another name. */
  private async isTakenUnder(
    markings: readonly Marking[],
    ownId: KeyId,
    claim: Claim,
    { request }: WrittenClaim,
    header: HeaderOf,
  ): Promise<boolean> {
    for (const { naming, ignore, headers } of markings)
      await request.prepareFor?.(ignore && { naming, ignore, headers })
    const looks = markings.flatMap(({ naming, ignore, headers }) => {
      const others = request.fingerprintsUnder?.(ignore && { naming, ignore, headers }) ?? []
      return [...new Set(others.length > 0 ? others : [request.fingerprint])]
        .map((fingerprint) => markerId(accountOf(naming, header), claim.sentKey, fingerprint))
        .filter(({ key }) => key !== ownId.key)
        .map(async (id) => {
          const { value: marker } = await this.records.readNote<Marker>(id)
          if (marker?.isCrowded) return true
          return (await this.rivalsIn(marker, claim)).some(({ holder, record }) => {
            // Under another naming, the same account text can stand for another account.
            const isSameAccount = !record.rules || record.rules.naming === naming
            return !areTwoCallers(claim, holder) && isSameAccount && isSameRequest(request, record)
          })
        })
    })
    return (await Promise.all(looks)).some(Boolean)
  }

  /** The keys that a marker leads to, if they are taken and are not the caller's own. */
  private async rivalsIn(marker: Marker | undefined, claim: Claim): Promise<{ holder: Holder; record: KeyRecord }[]> {
    const rivals = []
    for (const holder of marker ? [marker, ...(marker.beside ?? [])] : []) {
      if (isCallersOwn(holder, claim)) continue
      const record = current(
        await readFenced(this.records, { tenant: holder.tenant, key: holder.key ?? claim.sentKey }),
      )
      // Of two keys that verdicts have freed, the first holder's may run. Otherwise each would stop the other for good.
      const isReserved = record?.pinned && (holder === marker || !claim.own.pinned)
      if (record && (record.state !== 'released' || isReserved)) rivals.push({ holder, record })
    }
    return rivals
  }

  /** A marker is written to outlast its key's retention. Once the key is to expire much sooner, it need not. */
  private async shorten(id: KeyId, { marker, revision }: Mark, claimed: KeyRecord, saved: KeyRecord): Promise<void> {
    const lifetime = lifetimeBeside(saved)
    if (!marker.beside && lifetime < lifetimeBeside(claimed) / 2)
      await this.records.writeNote(id, marker, lifetime, revision)
  }
}

function holderOf({ own, sentKey, isLasting }: Claim): Holder {
  return { tenant: own.tenant, isLasting, ...(own.key !== sentKey && { key: own.key }) }
}

function withHolder(marker: Marker, holder: Holder): Marker {
  const { beside = [] } = marker
  if ([marker, ...beside].some(({ tenant, key }) => tenant === holder.tenant && key === holder.key)) return marker
  return beside.length < MOST_BESIDE ? { ...marker, beside: [...beside, holder] } : { ...marker, isCrowded: true }
}

function isCallersOwn(holder: Holder, { own, sentKey, aliases }: Claim): boolean {
  // The record of a request that followed a redirect can outlive the redirect's, and then only its marker leads to it.
  const hasLostRedirect = holder.key !== undefined && own.key === sentKey
  return !hasLostRedirect && [own, ...aliases].some(({ tenant }) => tenant === holder.tenant)
}

function areTwoCallers(claim: Claim, holder: Holder): boolean {
  return claim.isLasting && holder.isLasting
}

/** A marking as an entry of its service's note. */
export function entryOf({ naming, ignore, headers }: Marking): string {
  return JSON.stringify({ naming, ignore: ignore?.toSorted(), headers })
}

export function markingIn(entry: string): Marking {
  return JSON.parse(entry)
}
