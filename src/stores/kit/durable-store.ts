import { Events } from '../../core/events.js'
import { isNoteTenant } from '../../core/storage/notes.js'
import {
  type Row,
  type RowPage,
  type RowQuery,
  type Store,
  StoreStoppedError,
  type WriteResult,
} from '../../core/storage/store.js'
import { type Answer, Batcher, batched } from './batcher.js'
import { held, inForce } from './clock.js'
import { type Call, type Driver, LATER } from './driver.js'
import { Heartbeat } from './heartbeat.js'
import type { OpenOptions } from './opening.js'
import { callUnwatched, OWN_TENANT, ownId, partitionOf, partitionsOf } from './own-rows.js'
import type { Acceptance, LossAcceptance, Stop } from './state.js'
import { Unwatched } from './unwatched.js'
import { Watch } from './watch.js'

export interface StoreStatus {
  readonly id: string
  readonly stopped: Stop | undefined
  /** The latest acceptance of a loss. */
  readonly accepted: Acceptance | undefined
  /** No key expires until then, because the store's clock moved while nobody could check it. */
  readonly expiryHeldUntil: number | undefined
}

export interface DurableStore<Client = unknown> extends Store<Client> {
  readonly id: string
  readonly forOperator: Store<Client>
  status(): Promise<StoreStatus>
  /** Lets every process serve again. The keys that the store has forgotten are new keys from then on. */
  acceptLoss(acceptance: LossAcceptance): Promise<void>
  /** @internal Ends this process's heartbeat, for a command that works on the whole store and then closes it. */
  retire(): Promise<Unwatched>
}

/** Reports a trouble that no call's rejection would tell of. */
export function reporterFor({ logger }: OpenOptions): (trouble: unknown) => void {
  return (trouble) => new Events(Date.now, logger).fault('store', trouble)
}

/** Makes a store of a driver. The store must have been given its identity, or it is taken for an emptied one. */
export async function storeOn<Client = unknown>(
  driver: Driver & Pick<Store<Client>, 'begin'>,
  options: OpenOptions = {},
): Promise<DurableStore<Client>> {
  const watch = new Watch(driver, reporterFor(options))
  // A store that can be read but not written still opens, for the operator's listings.
  await watch.review().catch((error) => watch.state ?? Promise.reject(error))
  const heartbeat = new Heartbeat(watch, partitionsOf(driver))
  // Until its first beat, a process could not tell that the store has gone back.
  if (!options.isCommand) await heartbeat.beatNow()
  const batchers = partitionsOf(driver).map(
    (partition) => new Batcher(driver.lanes, (calls) => commit(partition, calls)),
  )
  const watched = batched((call) => (batchers[partitionOf(driver, call.id)] as Batcher).submit(call))
  const absentId = ownId(driver, 'absent', 0)

  async function commit(partition: number, calls: readonly Call[], alone = false): Promise<readonly Answer[]> {
    try {
      const { answers } = await watch.commit(partition, calls, alone)
      return answers.map((answer) => (answer === LATER ? answer : resultAsItCounts(answer)))
    } catch (error) {
      if (calls.length === 1 || !driver.isContention?.(error)) throw error
      // One locked row must not fail its whole batch, nor hold up the next.
      return calls.map(async (call) => (await commit(partition, [call], true))[0] as WriteResult)
    }
  }

  /** Allows for a leap of the clock, and for a loss of writes. */
  function asItCounts<Found extends Row>(row: Found, now: number): Found {
    const hold = inForce(watch.hold, now)
    const counted = hold ? held(row, hold) : row
    const lossAcceptedAt = watch.state?.lossAcceptedAt
    return row.open && row.writtenAt < (lossAcceptedAt ?? 0) ? { ...counted, lossAcceptedAt } : counted
  }

  function resultAsItCounts(result: WriteResult): WriteResult {
    if (result.written || !result.row) return result
    const row = asItCounts(result.row, result.now)
    return row === result.row ? result : { ...result, row }
  }

  function pageForCallers({ now, rows, next }: RowPage): RowPage {
    return { now, next, rows: rows.filter(({ tenant }) => tenant !== OWN_TENANT).map((row) => asItCounts(row, now)) }
  }

  async function list(query: RowQuery): Promise<RowPage> {
    watch.assertServing()
    const page = await driver.list(query)
    await watch.believe(page.now)
    return pageForCallers(page)
  }

  async function purge(limit: number): Promise<number> {
    // The driver is given a time that has been checked, since its own clock could leap at any moment.
    const { now } = await watched.get(absentId)
    return driver.purge(limit, inForce(watch.hold, now)?.from ?? now)
  }

  async function close(): Promise<void> {
    await Promise.all([heartbeat.stop(), ...batchers.map((batcher) => batcher.idle())])
    await driver.close()
  }

  const unwatched = batched(async (call) => resultAsItCounts(await callUnwatched(driver, call)))
  const store: Store<Client> = {
    ...watched,
    list,
    purge,
    close,
    ...(driver.begin && { begin: driver.begin }),
    countTallies: async (times) => driver.countTallies?.(times),
  }
  const identity = (): string => watch.state?.id ?? ''
  return {
    ...store,
    get id() {
      return identity()
    },
    forOperator: {
      ...store,
      get: unwatched.get,
      list: async (query) => pageForCallers(await driver.list(query)),
      // A person marks forgotten keys before accepting the loss. A note is refused, which is how a probe sees the stop.
      insert: (row) =>
        watched
          .insert(row)
          .catch((error) =>
            awaitsAcceptance(error) && !isNoteTenant(row.tenant) ? unwatched.insert(row) : Promise.reject(error),
          ),
      swap: (row, expected) =>
        watched
          .swap(row, expected)
          .catch((error) => (awaitsAcceptance(error) ? unwatched.swap(row, expected) : Promise.reject(error))),
    },
    async status() {
      await watch.review()
      const { now } = await unwatched.get(absentId).catch(() => ({ now: Date.now() }))
      const expiryHeldUntil = inForce(watch.hold, now)?.until
      return { id: identity(), stopped: watch.stopped, accepted: watch.state?.accepted, expiryHeldUntil }
    },
    acceptLoss: (acceptance) => watch.acceptLoss(acceptance),
    retire: () => heartbeat.stop().then(() => new Unwatched(driver)),
  }
}

/** A person may write to such a store. A write to either side of a copy would be lost. */
function awaitsAcceptance(error: unknown): boolean {
  return error instanceof StoreStoppedError && (error.stopCause === 'lost-writes' || error.stopCause === 'clock-leap')
}
