/** Asking the user's code what became of an effect in doubt. A step is asked about by its run, and plain work from here. */
import { hash } from 'node:crypto'
import { current } from '../../model/claims.js'
import { isDue, putOff, takeTurn } from '../../model/follow-up.js'
import { type KeyRecord, type KnownOutcome, type Snapshot, stepInDoubt, WHOLE } from '../../model/record.js'
import { settle, type Verdict } from '../../model/verdicts.js'
import type { Service } from '../claiming/service.js'
import type { Events } from '../events.js'
import type { Parts } from '../parts.js'
import { within } from '../runtime.js'
import { NOTE_LIFETIME, noteTenant } from '../storage/notes.js'
import type { KeyId, Row } from '../storage/store.js'
import { isOrphan, queueOfOrphans } from '../storage/upkeep.js'
import { DueKeys } from './due-keys.js'
import type { Sweeper } from './sweeper.js'

/** What a reconciler has found out. */
export interface ReconcilerAnswer {
  readonly outcome: KnownOutcome
  /** For `executed`. It is not sealed yet. */
  readonly payload: Uint8Array | undefined
  readonly reason: string
  readonly newId?: boolean | undefined
  readonly voided?: boolean | undefined
}

/** Undefined is "can't tell": the key stays held, and is asked about again later. */
export type Reconcile = (record: KeyRecord) => Promise<ReconcilerAnswer | undefined>

const QUESTIONS_AT_ONCE = 8
const PAGE = 200

/** The verdict that `ask` gives on the effect that is in doubt in `record`. Undefined if it cannot say. */
export function askReconciler(
  parts: Parts,
  record: KeyRecord,
  askedAt: number,
  ask: Reconcile,
): Promise<Verdict | undefined> {
  const step = stepInDoubt(record)?.name
  return askHook(parts, 'reconcile', record, async () => {
    const finding = await ask(record)
    if (!finding || !record.doubt) return undefined
    const payload = finding.payload && (await parts.payloads.saveForVerdict(record, step ?? WHOLE, finding.payload))
    return { ...finding, payload, step, attemptId: record.doubt.attemptId, askedAt, by: 'reconciler', force: false }
  })
}

/** Calls a hook of the user's. One that throws or takes too long is reported, and counts as having no answer. */
export async function askHook<Answer>(
  { runtime, settings, events }: Pick<Parts, 'runtime' | 'settings' | 'events'>,
  hook: 'lookup' | 'reconcile',
  id: KeyId,
  ask: () => Promise<Answer>,
): Promise<Answer | undefined> {
  try {
    return await within(runtime, settings.hookTimeoutMs, hook, ask())
  } catch (error) {
    events.fault(hook, error, id)
    return undefined
  }
}

interface Settled {
  readonly written: boolean
  readonly record: Pick<KeyRecord, 'tenant' | 'key' | 'operationId' | 'history'> | undefined
}

export function reportVerdict(events: Events, { written, record }: Settled): void {
  const entry = written ? record?.history.findLast((past) => past.type === 'verdict') : undefined
  if (!record || !entry) return
  const { tenant, key, operationId } = record
  const { outcome, by, forced, step } = entry
  events.emit({ type: 'verdict', tenant, key, operationId, outcome, by, forced, step })
}

/** Puts this service's unknown keys to the user's reconciler, in one process at a time. Keys with steps have their own. */
export class Reconciler {
  readonly queue: string
  private readonly queues: readonly string[]

  constructor(
    private readonly parts: Parts,
    private readonly service: Service,
    private readonly sweeper: Sweeper,
    private readonly reconcile: Reconcile,
  ) {
    const queues = service.queuesFor('reconcile')
    this.queues = queues
    this.queue = queues[0]
    new DueKeys(sweeper, {
      kind: 'reconciled',
      queues,
      pollMs: parts.settings.sweepIntervalMs,
      most: QUESTIONS_AT_ONCE,
      mostForATenant: QUESTIONS_AT_ONCE,
      perform: (id) => this.ask(id),
    })
    sweeper.addChore(() => this.adoptAll())
  }

  /** False if the key is no longer due. */
  private async ask(id: KeyId): Promise<boolean> {
    const { records, settings, events } = this.parts
    // Taking the turn is a write, so only one process asks at a time. It counts from a fresh reading of the clock.
    const turn = await records.update(await records.read(id), (seen) => {
      const record = current(seen)
      const isOurs = record && this.queues.includes(record.attempt?.terms.queue ?? '') && isDue(record, seen.now)
      return isOurs ? takeTurn(record, seen.now + settings.storeTimeoutMs + settings.hookTimeoutMs) : undefined
    })
    const { record } = turn
    if (!turn.written || !record?.doubt) return false

    const verdict = await askReconciler(this.parts, record, turn.now, this.reconcile)
    const settled = await records.update(turn, (seen) => {
      const latest = current(seen)
      return verdict && latest && settle(latest, verdict, seen.now)
    })
    reportVerdict(events, settled)
    if (settled.written) return true
    await records.update(turn, (seen) =>
      seen === turn ? putOff(record, settings.sweepIntervalMs, turn.now) : undefined,
    )
    return true
  }

  /** Moves this service's orphans to its reconciler's queue. */
  private async adoptAll(): Promise<void> {
    for (const name of this.service.names) {
      let after: string | undefined
      const pages = this.sweeper.paced(() => this.parts.records.list({ due: queueOfOrphans(name), after, limit: PAGE }))
      for await (const { rows, now, next } of pages) {
        await Promise.all(rows.map((row) => this.adopt(row, now)))
        after = next
        if (after === undefined) break
      }
    }
    await this.adoptLapsed()
  }

  /**
   * An orphan whose process died was never written as unknown. So each running key is looked at, in the order of its
   * claim, and a note says how far the service has come.
   */
  private async adoptLapsed(): Promise<void> {
    const { records, settings } = this.parts
    const id = { tenant: noteTenant('adopted'), key: hash('sha256', this.queues.join('\n')) }
    let bookmark = await records.readNote<string>(id)
    let after = bookmark.value
    let isPassingAll = true
    do {
      const page = await records.list({ open: true, untallied: true, after, limit: PAGE })
      let reached = bookmark.value
      for (const row of page.rows) {
        const isDone = await this.adopt(row, page.now)
        // A claim that is still being committed may yet appear before a recent one.
        isPassingAll &&= isDone && row.claimedAt < page.now - settings.storeTimeoutMs
        if (isPassingAll) reached = row.cursor
      }
      if (reached !== undefined && reached !== bookmark.value) {
        bookmark = await records.writeNote(id, reached, NOTE_LIFETIME, bookmark.revision)
        if (bookmark.value !== reached) return
      }
      after = page.next
    } while (after !== undefined && this.sweeper.mayStart)
  }

  /** False if the key must be looked at again, because it is still running. */
  private async adopt(row: Row, now: number): Promise<boolean> {
    const { records } = this.parts
    const orphanIn = (seen: Snapshot): KeyRecord | undefined => {
      const record = current(seen)
      return record && isOrphan(record) && this.service.names.includes(record.service) ? record : undefined
    }
    let listed: Snapshot
    try {
      listed = { now, record: records.decode(row) }
    } catch {
      return true
    }
    const result = await records.update(listed, (seen) => {
      const record = orphanIn(seen)
      if (record?.state !== 'unknown' || !record.attempt) return undefined
      return { ...record, attempt: { ...record.attempt, terms: { ...record.attempt.terms, queue: this.queue } } }
    })
    return orphanIn(result)?.state !== 'running'
  }
}
