import { type Duration, toMilliseconds } from '../core/duration.js'
import { type Context, createContext, type StoreOptions } from '../core/engine/context.js'
import { applyRuling, endingOf, type Verdict } from '../core/engine/verdict.js'
import type { Listener } from '../core/events.js'
import { infoOf, type KeyInfo } from '../core/key-info.js'
import type { KeyRecord, Labels, State } from '../core/model/record.js'
import { current, erase, type Objection, objectionTo, type Ruling } from '../core/model/transitions.js'
import { isNoteTenant } from '../core/storage/notes.js'
import type { KeyId } from '../core/storage/store.js'
import { secretIdOf } from '../core/storage/vault.js'
import type { StoredResponse } from '../http/response.js'

export interface KeyFilter {
  /** `running` and `unknown` come from an index, oldest first. Any other listing reads every key. */
  readonly state?: State | undefined
  readonly tenant?: string | undefined
  readonly key?: string | undefined
  /** Labels that a key must have, all of them. */
  readonly labels?: Labels | undefined
  /** Text to find, in any case, in the key, tenant, operation id or a label's value. */
  readonly search?: string | undefined
  /** Since the claim. */
  readonly olderThan?: Duration | undefined
  readonly newerThan?: Duration | undefined
  /** The `next` of the page before. */
  readonly after?: string | undefined
  /** Default 100. */
  readonly limit?: number | undefined
}

export interface KeyPage {
  /** The store's time. */
  readonly now: number
  /** A page reads a bounded number of keys, so it may be short, even empty, before the end. */
  readonly keys: readonly KeyInfo[]
  /** Keys whose records are damaged. They stay taken. */
  readonly unreadable: readonly KeyId[]
  readonly next: string | undefined
}

/** Who acts, and why. It goes into the key's history in the same write. */
export interface Signature {
  readonly by: string
  readonly reason: string
}

export interface ResolveOptions extends Signature {
  /** Accepts "not executed" before the grace period ends, or against a late result. */
  readonly force?: boolean | undefined
  /** The attempt that was looked into. The verdict is refused if the key has had another since. */
  readonly attemptId?: string | undefined
}

export type KeyChange =
  | { readonly done: true; readonly key: KeyInfo }
  | { readonly done: false; readonly refusal: 'not-found' }
  | { readonly done: false; readonly refusal: Objection | 'running'; readonly key: KeyInfo }

const STORE_PAGE = 500
const MOST_READ_FOR_A_PAGE = 50_000

/** The operator's side of a store: find keys, and settle the unknown ones. */
export class Keys {
  private readonly context: Context

  /** @internal */
  constructor(options: StoreOptions) {
    this.context = createContext(options)
  }

  subscribe(listener: Listener): () => void {
    return this.context.events.subscribe(listener)
  }

  /** Rejects unless the store takes a write. A read would pass on a store that is full or read-only. */
  async probe(): Promise<void> {
    const { records, runtime } = this.context
    const id = { tenant: 'unavez-probe', key: runtime.uuid() }
    const expired = { ...id, revision: 0, open: false, body: Buffer.of(0), claimedAt: undefined, lifetime: 0 }
    await records.call('insert', () => records.store.insert(expired))
  }

  async get(id: KeyId): Promise<KeyInfo | undefined> {
    const record = current(await this.context.records.read(id))
    return record && infoOf(record)
  }

  /** The stored response, or an unknown key's saved error. Throws without the secret that encrypted it. */
  async response(id: KeyId): Promise<StoredResponse | undefined> {
    const record = current(await this.context.records.read(id))
    return record?.response && this.context.vault.open(record, record.response)
  }

  async list(filter: KeyFilter = {}): Promise<KeyPage> {
    const { records } = this.context
    const { state, tenant, key, limit = 100 } = filter
    if (!Number.isInteger(limit) || limit < 1) throw new RangeError(`limit is ${limit}: write a whole number from 1`)
    const open = state === 'running' || state === 'unknown'
    const matches = matcherFor(filter)
    const keys: KeyInfo[] = []
    const unreadable: KeyId[] = []
    for (let after = filter.after, read = STORE_PAGE; ; read += STORE_PAGE) {
      const query = { open, tenant, key, after, limit: STORE_PAGE }
      const { now, rows, next } = await records.call('list', () => records.store.list(query))
      for (const row of rows) {
        let record: KeyRecord | undefined
        try {
          record =
            row.expiresAt > now && !isNoteTenant(row.tenant) ? current({ now, record: records.decode(row) }) : undefined
        } catch {
          unreadable.push({ tenant: row.tenant, key: row.key })
        }
        if (record && matches(record, now)) {
          if (keys.length === limit) return { now, keys, unreadable, next: after }
          keys.push(infoOf(record))
        }
        after = row.cursor
      }
      if (next === undefined || read >= MOST_READ_FOR_A_PAGE) return { now, keys, unreadable, next }
      after = next
    }
  }

  async resolve(id: KeyId, verdict: Verdict, options: ResolveOptions): Promise<KeyChange> {
    const signature = checkSignature(options)
    const seen = await this.context.records.read(id)
    const record = current(seen)
    if (!record) return { done: false, refusal: 'not-found' }
    const ruling: Ruling = {
      ...signature,
      ending: endingOf(this.context, record, verdict),
      attemptId: options.attemptId ?? record.attempt?.id ?? '',
      askedAt: seen.now,
      force: options.force === true,
    }
    // The response is sealed for this record, so it must not land on one that takes its place.
    const objection = objectionTo(record, ruling)
    if (objection) return { done: false, refusal: objection, key: infoOf(record) }
    const result = await applyRuling(this.context, seen, ruling)
    const after = current(result)
    if (!after) return { done: false, refusal: 'not-found' }
    if (result.written) return { done: true, key: infoOf(after) }
    return { done: false, refusal: objectionTo(after, ruling) ?? 'not-unknown', key: infoOf(after) }
  }

  /** Removes the response and the labels. The key stays as taken as it was. */
  erase(id: KeyId, signature: Signature): Promise<KeyChange> {
    const { by, reason } = checkSignature(signature)
    return this.change(id, (record, now) => erase(record, by, reason, now))
  }

  /** Encrypts a stored response with the first secret, so that an older one can be retired. */
  reencrypt(id: KeyId): Promise<KeyChange> {
    const { vault } = this.context
    if (!vault.secretId) throw new TypeError('There is no secret to encrypt with')
    return this.change(id, (record) => {
      const { attempt, response } = record
      const stale = response && secretIdOf(response) !== vault.secretId
      if (!stale && (!attempt || attempt.secretId === vault.secretId)) return undefined
      return {
        ...record,
        attempt: attempt && { ...attempt, secretId: vault.secretId },
        response: response && vault.seal(record, vault.open(record, response)),
      }
    })
  }

  private async change(id: KeyId, edit: (record: KeyRecord, now: number) => KeyRecord | undefined): Promise<KeyChange> {
    const { records } = this.context
    const result = await records.update(await records.read(id), (seen) => {
      const record = current(seen)
      return record && record.state !== 'running' ? edit(record, seen.now) : undefined
    })
    const record = current(result)
    if (!record) return { done: false, refusal: 'not-found' }
    const key = infoOf(record)
    return record.state === 'running' ? { done: false, refusal: 'running', key } : { done: true, key }
  }
}

/**
 * @example
 * const keys = createKeys({ store })
 * const { keys: held } = await keys.list({ state: 'unknown' })
 */
export function createKeys(options: StoreOptions): Keys {
  return new Keys(options)
}

function matcherFor(filter: KeyFilter): (record: KeyRecord, now: number) => boolean {
  const least = filter.olderThan === undefined ? -Infinity : toMilliseconds('olderThan', filter.olderThan, 0)
  const most = filter.newerThan === undefined ? Infinity : toMilliseconds('newerThan', filter.newerThan, 0)
  const wanted = Object.entries(filter.labels ?? {})
  const search = filter.search?.trim().toLowerCase()
  return ({ state, labels, claimedAt, key, tenant, operationId }, now) =>
    (!filter.state || state === filter.state) &&
    now - claimedAt >= least &&
    now - claimedAt <= most &&
    wanted.every(([name, value]) => labels[name] === value) &&
    (!search ||
      [key, tenant, operationId, ...Object.values(labels)].some((text) => text.toLowerCase().includes(search)))
}

function checkSignature(signature: Signature): Signature {
  const [by, reason] = [signature.by?.trim(), signature.reason?.trim()]
  if (!by || by.length > 200) throw new RangeError('by must name who acts, in 1 to 200 characters')
  if (!reason || reason.length > 1000) throw new RangeError('reason must say why, in 1 to 1000 characters')
  return { by, reason }
}
