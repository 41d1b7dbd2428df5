/**
 * The items of `each`. An item's claim names its batch, and the item does not expire until the batch has saved its end.
 * So an item whose end is not saved, and which has no key, has never started.
 */
import { fingerprintOf } from '../../fingerprint/canonical.js'
import { current, joinBatch, leaveBatch } from '../../model/claims.js'
import { type BatchRef, hasStartedOver, isOpen, type KeyId, type KeyRecord, type Snapshot } from '../../model/record.js'
import type { Decision } from '../claiming/decider.js'
import type { WorkRequest } from '../claiming/request.js'
import type { Engine } from '../engine.js'
import { messageOf } from '../events.js'
import { checkOptionNames } from '../options.js'
import type { Sight } from '../running/wait-runner.js'
import { operationIdOfItem, stepIdOf } from '../step-id.js'
import type { ItemProgress, Progress } from '../work/progress.js'
import { decodeValue, encodeValue } from '../work/values.js'
import { progressOf } from './follow.js'

const MOST_ITEMS = 10_000
const AT_ONCE = 200
/** Of its items' values together. Beyond that, an item's progress has its state alone. */
const MOST_VALUE_BYTES = 16 * 1024 * 1024

/** The defined operation whose keys the items are. */
export interface ItemOperation {
  readonly name: string
  /** Throws if the item cannot be keyed or compared. */
  requestFor(batch: KeyRecord, key: unknown, input: unknown): WorkRequest
  /** The item's key, under whichever of its tenant's names has it. */
  read(request: WorkRequest): Promise<Snapshot>
  /** Stores the item, unless its key is taken. */
  start(request: WorkRequest, seen: Snapshot | undefined): Promise<Decision>
}

type Ends = (ItemProgress | null)[]
type ItemState = Progress['state'] | 'refused'

export class Batch {
  /** Of the items, so that a run that brings others is stopped. */
  readonly hash: string
  private readonly requests: readonly WorkRequest[]
  private readonly ref: BatchRef

  /** Throws on a misuse. */
  constructor(
    private readonly engine: Engine,
    private readonly operation: ItemOperation,
    batch: KeyRecord,
    private readonly name: string,
    items: unknown,
  ) {
    if (!Array.isArray(items)) throw new TypeError('its items are not a list of { key, input }')
    if (items.length > MOST_ITEMS)
      throw new RangeError(`it has ${items.length} items, and takes ${MOST_ITEMS}. Split it into several`)
    this.requests = Array.from(items, (item, at) => {
      try {
        checkOptionNames('an item', item ?? {}, ['key', 'input'])
        return operation.requestFor(batch, item?.key, item?.input)
      } catch (error) {
        throw new TypeError(`items[${at}]: ${messageOf(error)}`)
      }
    })
    this.hash = fingerprintOf(
      JSON.stringify([operation.name, this.requests.map(({ key, fingerprint }) => [key, fingerprint])]),
    )
    this.ref = { key: batch.key, id: stepIdOf(batch, name) }
  }

  /** Starts the items that have not started, and notes those that have ended. Rejects if the store fails. */
  async look(batch: KeyRecord, stored: Uint8Array | undefined, mayGoOn: () => boolean): Promise<Sight | undefined> {
    const { requests } = this
    this.engine.alarms.beforeLook(batch)
    const ends: Ends = stored ? decodeValue(stored) : requests.map(() => null)
    const firstWith = new Map(requests.map(({ key }, at) => [key, at] as const).reverse())
    const states = new Map<number, ItemState>()
    const ended: KeyId[] = []
    let room = MOST_VALUE_BYTES - (stored?.length ?? 0)
    let hasNews = !stored

    const unended = [...firstWith.values()].reverse().filter((at) => !ends[at])
    const isWhole = await inGroups(unended, mayGoOn, async (at) => {
      const record = await this.follow(batch, requests[at] as WorkRequest)
      if (typeof record === 'string' && record !== 'refused') return void states.set(at, record)
      if (record !== 'refused' && isOpen(record)) return void states.set(at, record.state)
      const end = record === 'refused' ? { state: record } : ((await progressOf(this.engine, record)) as ItemProgress)
      room -= encodeValue(end).length
      ends[at] =
        room < 0 && end.state === 'completed' ? { state: 'completed', value: undefined } : (end as ItemProgress)
      hasNews = true
      if (record !== 'refused') ended.push({ tenant: record.tenant, key: record.key })
    })
    if (!isWhole) return undefined
    if (room < 0 && hasNews) {
      const message = `The items of "${this.name}" gave over ${MOST_VALUE_BYTES} bytes, so some have no value in its result`
      this.engine.events.fault('value', message, batch)
    }

    const counts: Partial<Record<ItemState, number>> = {}
    for (const [at, { key, fingerprint }] of requests.entries()) {
      // A key that is listed twice is one item, with the input that came first.
      const first = firstWith.get(key) as number
      ends[at] ??= fingerprint === requests[first]?.fingerprint ? (ends[first] ?? null) : { state: 'refused' }
      const state = ends[at]?.state ?? (states.get(first) as ItemState)
      counts[state] = (counts[state] ?? 0) + 1
    }
    const letGo = async (): Promise<void> =>
      void (await inGroups(
        ended,
        () => true,
        (id) => letItemGo(this.engine.tools.records, id, this.ref.id),
      ))
    return { ends: hasNews ? encodeValue(ends) : undefined, counts, isFinished: states.size === 0, letGo }
  }

  /** The item's record, once it has started and is bound to this batch. Where there is none to give, its state. */
  private async follow(batch: KeyRecord, given: WorkRequest): Promise<KeyRecord | ItemState> {
    const { operation, ref } = this
    const seen = await operation.read(given)
    const found = current(seen)
    // The batch has started this item, whose handler has then freed its key.
    if (found?.state === 'released' && hasStartedOver(found) && !joinBatch(found, ref)) return found

    const item = {
      operationId: operationIdOfItem(batch.operationId, this.name, given.key),
      batch: { ...ref, lostRun: batch.lostRun },
    }
    const request = { ...given, defined: given.defined && { ...given.defined, ...item } }
    const decision = await operation.start(request, !found || found.tenant === given.tenant ? seen : undefined)
    if (decision.kind === 'run') return 'running'
    if (decision.kind === 'different-request' || decision.kind === 'other-service') return 'refused'
    if (decision.kind === 'unreadable') return 'unknown'
    if (!decision.record) throw new Error('The store did not take an item')
    if (!isOpen(decision.record) || !joinBatch(decision.record, ref)) return decision.record
    // Another batch or a caller has started it.
    const { records } = this.engine.tools
    const joined = await records.update(await records.read(decision.record), (latest) => {
      const record = current(latest)
      return record && joinBatch(record, ref)
    })
    return current(joined) ?? 'released'
  }
}

async function letItemGo(records: Engine['tools']['records'], id: KeyId, batchId: string): Promise<void> {
  await records.update(await records.read(id), (seen) => {
    const record = current(seen)
    return record && leaveBatch(record, batchId)
  })
}

/** False if it had to stop. */
async function inGroups<Item>(
  items: readonly Item[],
  mayGoOn: () => boolean,
  call: (item: Item) => Promise<void>,
): Promise<boolean> {
  for (let from = 0; from < items.length; from += AT_ONCE) {
    if (!mayGoOn()) return false
    const results = await Promise.allSettled(items.slice(from, from + AT_ONCE).map(call))
    for (const result of results) if (result.status === 'rejected') throw result.reason
  }
  return true
}
