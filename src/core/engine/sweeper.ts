import { infoOf, type KeyInfo } from '../key-info.js'
import { graceEndsAt, type KeyRecord, type Snapshot } from '../model/record.js'
import { current, type Ruling } from '../model/transitions.js'
import { sleep, within } from '../runtime.js'
import type { Row } from '../storage/store.js'
import type { Context } from './context.js'
import { applyRuling, endingOf, type Verdict } from './verdict.js'

/** Undefined, or `unknown`, is "can't tell": the key stays held and is asked about again later. */
export type Reconcile = (
  key: KeyInfo,
) => Promise<(Verdict & { readonly reason?: string | undefined }) | { readonly outcome: 'unknown' } | undefined>

const PAGE = 200
const QUESTIONS_AT_ONCE = 8
const LONGEST_BACKOFF = 3_600_000
const PURGE_STEP = 250

/** The background work: putting unknown keys to the reconciler, and purging expired ones. */
export class Sweeper {
  private stopped = false
  private readonly timers = new Set<() => void>()
  private readonly rounds = new Set<Promise<void>>()

  constructor(
    private readonly context: Context,
    private readonly source: string,
    reconcile: Reconcile | undefined,
  ) {
    this.repeat(() => this.purge())
    if (reconcile) this.repeat(() => this.reconcileAll(reconcile))
  }

  async stop(): Promise<void> {
    this.stopped = true
    for (const cancel of this.timers) cancel()
    await Promise.all(this.rounds)
  }

  private repeat(job: () => Promise<void>): void {
    if (this.stopped) return
    const run = (): void => {
      this.timers.delete(cancel)
      // The store's faults are reported where they happen; the next round tries again.
      const round = job()
        .catch(() => {})
        .finally(() => {
          this.rounds.delete(round)
          this.repeat(job)
        })
      this.rounds.add(round)
    }
    const cancel = this.context.runtime.after(this.context.settings.sweepIntervalMs, run, true)
    this.timers.add(cancel)
  }

  private async purge(): Promise<void> {
    const { records, runtime } = this.context
    while (!this.stopped) {
      const startedAt = runtime.now()
      if ((await records.call('purge', () => records.store.purge(PURGE_STEP))) < PURGE_STEP) return
      // Payments get most of the store's time.
      await sleep(runtime, 4 * (runtime.now() - startedAt))
    }
  }

  private async reconcileAll(reconcile: Reconcile): Promise<void> {
    const { records } = this.context
    let after: string | undefined
    do {
      const page = await records.call('list', () => records.store.list({ open: true, after, limit: PAGE }))
      const queue = page.rows.values()
      const work = async (): Promise<void> => {
        // One key that cannot be read or written must not hold up the others.
        for (const row of queue) if (!this.stopped) await this.ask(reconcile, row, page.now).catch(() => {})
      }
      await Promise.all(Array.from({ length: QUESTIONS_AT_ONCE }, work))
      after = page.next
    } while (after !== undefined && !this.stopped)
  }

  private async ask(reconcile: Reconcile, row: Row, listedAt: number): Promise<void> {
    const { records, runtime, settings, events } = this.context
    const listed = { now: listedAt, record: records.decode(row) }
    if (!this.due(listed)) return
    // Taking the turn is a write, so only one process asks at a time. It counts from a fresh reading of the clock.
    const turn = await records.update(await records.read(row), (seen) => {
      const record = this.due(seen)
      const notBefore = seen.now + settings.storeTimeoutMs + settings.hookTimeoutMs
      return record && { ...record, asked: { times: (record.asked?.times ?? 0) + 1, notBefore } }
    })
    const { record } = turn
    if (!turn.written || !record?.attempt) return

    let ruling: Ruling | undefined
    try {
      const verdict = await within(runtime, settings.hookTimeoutMs, 'reconcile', reconcile(infoOf(record)))
      if (verdict && verdict.outcome !== 'unknown') {
        const ending = endingOf(this.context, record, verdict)
        const reason = String(verdict.reason ?? '').slice(0, 1000)
        ruling = { ending, attemptId: record.attempt.id, askedAt: turn.now, by: 'reconciler', reason, force: false }
      }
    } catch (error) {
      events.fault('reconcile', error, record)
    }
    if (ruling && (await applyRuling(this.context, turn, ruling)).written) return
    await records.update(turn, (seen) =>
      seen.record?.revision === record.revision ? this.putOff(record, turn.now) : undefined,
    )
  }

  private due(seen: Snapshot): KeyRecord | undefined {
    const record = current(seen)
    const mine = record?.state === 'unknown' && record.attempt?.source === this.source
    return mine && seen.now >= (record.asked?.notBefore ?? 0) ? record : undefined
  }

  private putOff(record: KeyRecord, now: number): KeyRecord {
    const times = record.asked?.times ?? 1
    const backedOff = now + Math.min(this.context.settings.sweepIntervalMs * 2 ** (times - 1), LONGEST_BACKOFF)
    // The first moment at which "not executed" counts is worth a question.
    const graceEnd = record.attempt ? graceEndsAt(record, record.attempt) : 0
    return { ...record, asked: { times, notBefore: now < graceEnd ? Math.min(backedOff, graceEnd) : backedOff } }
  }
}
