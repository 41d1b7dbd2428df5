import type { Result } from '../../model/effects.js'
import {
  type BatchRef,
  type Definition,
  type EffectTerms,
  isMarkedTaken,
  type KeyRecord,
  type Labels,
  type LostRun,
  type Retries,
  type Rules,
  type Terms,
} from '../../model/record.js'
import type { Sealed } from '../storage/payloads.js'
import type { KeyId } from '../storage/store.js'

/** The terms that a route or a call chooses. The engine adds its own. */
export type WorkTerms = Pick<Terms, 'resumable' | 'timeoutMs' | 'graceMs' | 'retentionMs'> &
  Pick<EffectTerms, 'transactional' | 'repeatableMs'>

/** Where else a caller's key may be, given every naming that the service has used. */
export type AliasesUnder = (namings: readonly string[]) => readonly Alias[]

/** A request to run some work under a key, whether it came by HTTP or through `once`. */
export interface WorkRequest extends KeyId {
  readonly fingerprint: string
  readonly rules: Rules | undefined
  /** The fingerprints that this request would have had under other rules, or in version 0.1.0. */
  fingerprintsUnder?(rules: Rules | undefined): readonly string[]
  /** Where those take long, this works them out ahead, without holding up other requests. */
  readonly prepareFor?: ((rules: Rules | undefined) => Promise<void>) | undefined
  readonly aliasesUnder?: AliasesUnder
  readonly afterClaim?: AfterClaim | undefined
  /** The hash of a value that only one key may hold at a time. */
  readonly unique?: string | undefined
  /** The key as the caller sent it, if the request is stored under another. */
  readonly sentKey?: string
  readonly labels: Labels
  readonly route: string
  readonly methodAndPath?: string
  /** How long the request has waited for the store already. Its claim gets that much less, so that a 503 still comes in time. */
  readonly waitedMs?: number
  /** Whether a duplicate waits for the running attempt. */
  readonly wait: boolean
  /** False for a request that only starts an operation, and leaves a paused or unknown one as it is. */
  readonly mayContinue?: boolean
  /** False while no work can run. The key is only read, and a request that could have claimed it is `unavailable`. */
  readonly mayClaim?: boolean
  readonly terms: WorkTerms
  readonly defined?: Defined | undefined
  readonly observed?: Observed | undefined
}

/** Runs once a claim is written and has no twin, before any work starts. If it rejects, the claim is taken back. */
export type AfterClaim = (claim: WrittenClaim) => Promise<Clearance> | undefined

export interface WrittenClaim {
  readonly request: WorkRequest
  readonly record: KeyRecord
  /** The store's fence when it took the claim. */
  readonly fence: number | undefined
  /** The caller's other stored names. No key under one of them goes first. */
  readonly aliases: readonly Alias[]
}

export interface Clearance {
  /** A tenant that may be the same caller has this key and request, so the claim gives way, unless it is observed. */
  readonly isTaken?: boolean
  readonly seal?: Sealer | undefined
  /** Hears of the record whenever the attempt has stopped and saved it. */
  readonly onSaved?: ((record: KeyRecord) => Promise<void>) | undefined
}

/**
 * What the work's answer shows of the caller's credential. `rejected`: nothing, and the request was turned down.
 * `unclear`: nothing, and the work may have had its effect.
 */
export type Reception = 'accepted' | 'rejected' | 'unclear'

/** May store less of an ending, or store it for less time. Undefined if it is stored as usual. */
export type Sealer = (
  ending: Result,
  reception: Reception,
) => Promise<{ readonly ending: Result; readonly sealed?: Sealed } | undefined>

/** What observe mode adds to a request, whose work runs whatever its claim finds. */
interface Observed {
  /** The work may have started under this id before the claim is written. */
  readonly operationId: string
  /** Whether this completed key's response is an error. */
  isRejection(record: KeyRecord): boolean
}

/** What a defined operation adds to its request. */
export interface Defined extends Definition {
  readonly retries: Retries
  /** Stored with the first claim. Background work has none, and claims only a key that is due. */
  readonly input: Uint8Array | undefined
  /** The attempt of the route that hands its key over. */
  readonly takesOver?: string | undefined
  /** For a new key. By default its id is random. */
  readonly operationId?: string | undefined
  /** The batch that starts it as an item. If that has lost writes, the item may have run unseen too. */
  readonly batch?: (BatchRef & { readonly lostRun: LostRun | undefined }) | undefined
}

/** Another name that the request's tenant has, or had. */
export interface Alias {
  readonly tenant: string
  /** A record under that name is this caller's only if it was made under this naming. */
  readonly naming: string
  /** False if that name stood for more accounts, or fewer. A different request there is then somebody else's. */
  readonly isSameAccount: boolean
}

/** What to wait for before `isSameRequest`, if anything. */
export function preparation(
  request: WorkRequest,
  stored: { fingerprint: string; rules: Rules | undefined } | undefined,
): Promise<void> | undefined {
  return stored && stored.fingerprint !== request.fingerprint ? request.prepareFor?.(stored.rules) : undefined
}

export function isSameRequest(
  request: WorkRequest,
  stored: { fingerprint: string; rules: Rules | undefined },
): boolean {
  // A key that was marked as taken may have been any request's.
  if (request.fingerprint === stored.fingerprint || isMarkedTaken(stored)) return true
  return request.fingerprintsUnder?.(stored.rules).includes(stored.fingerprint) ?? false
}
