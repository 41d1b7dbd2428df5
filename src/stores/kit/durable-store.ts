import { Events } from '../../engine/events.js'
import { systemRuntime } from '../../engine/runtime.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import { Records } from '../../engine/storage/records.js'
import {
  type Answered,
  type KeyId,
  type Reading,
  type Row,
  type RowPage,
  type RowQuery,
  type Store,
  StoreStoppedError,
  type WriteResult,
} from '../../engine/storage/store.js'
import { migrateStore } from '../../upgrade/migration.js'
import { type Answer, Batcher, batched } from './batcher.js'
import { held, inForce } from './clock.js'
import { type Call, type Driver, LATER } from './driver.js'
import { raiseFence } from './fence.js'
import { Heartbeat } from './heartbeat.js'
import type { OpenOptions } from './opening.js'
import { absentId, callUnwatched, OWN_TENANT, partitionOf, partitionsOf } from './own-rows.js'
import { type Acceptance, hasOtherOrigin, isPause, pauseAt, type Stop } from './state.js'
import {
  type AcceptedLoss,
  acceptLoss,
  type LossAcceptance,
  type PauseOptions,
  pause,
  type ResumeOptions,
  resume,
} from './stopping.js'
import { Unwatched } from './unwatched.js'
import { Watch } from './watch.js'

/** Only a person waits for a pause or an acceptance, so their calls may take longer than a payment's. */
const COMMAND_TIMEOUT_MS = 30_000

export interface StoreStatus {
  readonly id: string
  /** Why the store serves nothing. A paused store has the cause `paused`. */
  readonly stopped: Stop | undefined
  /** A pause has begun, and waits for running work. */
  readonly pausingSince: number | undefined
  /** This is a restored copy of a paused store, so it resumes only with `originalNeverResumed`. */
  readonly isPausedCopy: boolean
  /** The latest acceptance of a loss. */
  readonly accepted: Acceptance | undefined
  /** No key expires until then, because the store's clock moved while nobody could check it. */
  readonly expiryHeldUntil: number | undefined
}

export interface DurableStore<Client = unknown> extends Store<Client> {
  readonly id: string
  readonly forOperator: Store<Client>
  status(): Promise<StoreStatus>
  /** Refuses new work in every process, waits for running work to save, and then ends all writes. */
  pause(options?: PauseOptions): Promise<void>
  /** Ends a pause, with nothing in doubt. */
  resume(options?: ResumeOptions): Promise<void>
  /** Lets every process serve again. The keys that the store has forgotten are new keys from then on. */
  acceptLoss(acceptance: LossAcceptance): Promise<AcceptedLoss>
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
  await migrateStore(driver, options)
  const events = new Events(Date.now, options.logger)
  const watch = new Watch(driver, options.isCommand === true, (stop) =>
    stop.stopCause === 'paused' ? events.advise(stop.message) : reporterFor(options)(stop),
  )
  // A store that can be read but not written still opens, for the operator's listings.
  await (watch.isCommand ? watch.review() : watch.reviewPatiently()).catch(
    (error) => watch.state ?? Promise.reject(error),
  )
  const heartbeat = new Heartbeat(watch, partitionsOf(driver))
  // Until its first beat, a process could not tell that the store has gone back.
  if (!watch.isCommand) await heartbeat.beatNow()
  const batchers = partitionsOf(driver).map(
    (partition) => new Batcher(driver.lanes, (calls) => commit(partition, calls)),
  )
  const submit = (call: Call): Promise<WriteResult> => (batchers[partitionOf(driver, call.id)] as Batcher).submit(call)
  // A read is answered like a write that lost, and so has the fence too.
  const watched = { ...batched(submit), get: (id: KeyId) => submit({ id }) as Promise<Reading> }
  const absent = absentId(driver)

  async function commit(partition: number, calls: readonly Call[], alone = false): Promise<readonly Answer[]> {
    try {
      const { answers, fence } = await watch.commit(partition, calls, alone)
      return calls.map((call, index) => answerTo(call, answers[index] as WriteResult | typeof LATER, fence))
    } catch (error) {
      if (calls.length === 1 || !driver.isContention?.(error)) throw error
      // One locked row must not fail its whole batch, nor hold up the next.
      return calls.map(async (call) => (await commit(partition, [call], true))[0] as WriteResult)
    }
  }

  /** While the store is pausing, a claim that would have lost still learns why, so replays go on. */
  function answerTo({ write, expected }: Call, answer: WriteResult | typeof LATER, fence: number | undefined): Answer {
    if (answer === LATER) return answer
    const { written, now } = answer
    const result: WriteResult = written ? { written, now, fence } : { written, now, fence, row: answer.row }
    if (write?.raisesFence && (result.written || result.row?.revision === write.revision))
      return raiseFence(driver).then(() => result)
    const since = watch.state?.pausingSince
    const isRefused = since !== undefined && write?.isClaim && !result.written && result.row?.revision === expected
    return isRefused ? Promise.reject(new StoreStoppedError('paused', pauseAt(since).detail)) : resultAsItCounts(result)
  }

  /** Allows for a leap of the clock, for a loss of writes, and for the time in which the store did not serve. */
  function asItCounts<Found extends Row>(row: Found, now: number): Found {
    const hold = inForce(watch.hold, now)
    const counted = hold ? held(row, hold) : row
    if (!row.open) return counted
    const { state, stopped } = watch
    const lossAcceptedAt = state?.lossAcceptedAt
    const reopenedAt = stopped || state?.pausingSince !== undefined ? now : state?.reopenedAt
    const reopened = reopenedAt === undefined ? counted : { ...counted, reopenedAt }
    return row.writtenAt < (lossAcceptedAt ?? 0) ? { ...reopened, lossAcceptedAt } : reopened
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
    if (watch.stopped) await watch.assertServingNow()
    const page = await driver.list(query)
    await watch.assertClockPlausible(page.now)
    await watch.catchUp(page.now)
    return pageForCallers(page)
  }

  /** A person may read a store that cannot be reviewed, such as one that takes no writes. */
  async function forPerson<Found extends Answered>(reading: Promise<Found>): Promise<Found> {
    const found = await reading
    await watch.catchUp(found.now).catch(() => {})
    return found
  }

  async function purge(limit: number): Promise<number> {
    // The driver is given a time that has been checked, since its own clock could leap at any moment.
    const { now } = await watched.get(absent)
    return driver.purge(limit, inForce(watch.hold, now)?.from ?? now)
  }

  async function close(): Promise<void> {
    await Promise.all([heartbeat.stop(), ...batchers.map((batcher) => batcher.idle())])
    await driver.close()
  }

  const unwatched = batched(async (call) => resultAsItCounts(await forPerson(callUnwatched(driver, call))))
  const store: Store<Client> = {
    ...watched,
    list,
    purge,
    close,
    ...(driver.begin && { begin: driver.begin }),
    countTallies: async (times) => driver.countTallies?.(times),
  }
  const forOperator: Store<Client> = {
    ...store,
    get: unwatched.get,
    list: async (query) => pageForCallers(await forPerson(driver.list(query))),
    // A person marks forgotten keys before accepting the loss. A note is refused like a claim, which a probe relies on.
    insert: (row) =>
      isNoteTenant(row.tenant)
        ? watched.insert({ ...row, isClaim: true })
        : watched
            .insert(row)
            .catch((error) => (awaitsAcceptance(error) ? unwatched.insert(row) : Promise.reject(error))),
    swap: (row, expected) =>
      watched
        .swap(row, expected)
        .catch((error) => (awaitsAcceptance(error) ? unwatched.swap(row, expected) : Promise.reject(error))),
  }
  const records = new Records<unknown>(forOperator, systemRuntime, events, COMMAND_TIMEOUT_MS)
  const identity = (): string => watch.state?.id ?? ''

  async function status(): Promise<StoreStatus> {
    await watch.reviewPatiently()
    const { now } = await unwatched.get(absent).catch(() => ({ now: Date.now() }))
    const { state, stopped, hold } = watch
    // A paused store may be out of reach, in the middle of its restore.
    const origin = isPause(stopped) ? await driver.origin?.().catch(() => undefined) : undefined
    return {
      id: identity(),
      stopped,
      pausingSince: stopped ? undefined : state?.pausingSince,
      isPausedCopy: hasOtherOrigin(state, origin),
      accepted: state?.accepted,
      expiryHeldUntil: inForce(hold, now)?.until,
    }
  }

  return {
    ...store,
    get id() {
      return identity()
    },
    forOperator,
    status,
    pause: (pauseOptions = {}) => pause(watch, new Unwatched(driver), records, pauseOptions),
    resume: (resumeOptions = {}) => resume(watch, new Unwatched(driver), resumeOptions),
    acceptLoss: (acceptance) => acceptLoss(watch, driver, records, acceptance),
    retire: () => heartbeat.stop().then(() => new Unwatched(driver)),
  }
}

/** A person may write to such a store. A write to either side of a copy, or to a paused store, could be lost. */
function awaitsAcceptance(error: unknown): boolean {
  return error instanceof StoreStoppedError && (error.stopCause === 'lost-writes' || error.stopCause === 'clock-leap')
}
