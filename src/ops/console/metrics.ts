/** Prometheus metrics: counters of events, and gauges that are read from the store at each scrape. */

import { Counter, Gauge, Histogram, Registry } from 'prom-client'
import type { FaultSource, Listener } from '../../engine/events.js'
import type { Keys } from '../keys/keys.js'
import { type Counts, countKeys, RESUMERS, StepLabels, type StoreHealth, storeHealth } from './summary.js'

/** A series that first appears at 1 shows no increase, and its alert would stay silent. So these start at 0. */
const ALERTED_FAULTS: readonly FaultSource[] = ['store', 'record', 'reconcile', 'steps', 'value', 'service']

/** A guard, a `once`, or a `Keys`. */
export interface Watched {
  subscribe(listener: Listener): () => void
}

export interface MetricsOptions {
  readonly watch: readonly Watched[]
  /** Read at each scrape, for the number and age of open keys. */
  readonly keys: Keys
  /** Default: a new one. */
  readonly registry?: Registry | undefined
}

/**
 * Prometheus metrics. No label holds a key or a tenant.
 *
 * @example
 * const registry = createMetrics({ watch: [guard], keys: createKeys({ store }) })
 * app.get('/metrics', () => registry.metrics())
 */
export function createMetrics({ watch, keys, registry = new Registry() }: MetricsOptions): Registry {
  const registers = [registry]
  const counter = (name: string, help: string, ...labelNames: string[]): Counter =>
    new Counter({ name: `unavez_${name}_total`, help, labelNames, registers })
  const outcomes = counter('outcomes', 'Attempts that ended, by outcome', 'route', 'outcome')
  const steps = counter('steps', 'Steps that ran, by outcome', 'route', 'step', 'outcome')
  const answers = counter(
    'answers',
    'Requests answered without running: replayed, or a refusal code',
    'route',
    'answer',
  )
  const keyless = counter('requests_without_key', 'Requests that had no key, refused or passed on', 'route')
  const letThrough = counter(
    'let_through',
    'Requests that ran, and that enforce would have stopped',
    'route',
    'finding',
  )
  const limited = counter('limit_refusals', 'Requests turned away at a limit', 'limit')
  const verdicts = counter('verdicts', 'Unknown keys and steps settled', 'outcome', 'by')
  const contradictions = counter(
    'contradictions',
    'Late results that contradicted a verdict, and signals that reached no wait',
  )
  const signals = counter('signals', 'Signals sent to defined operations, by receipt', 'route', 'receipt')
  const cancels = counter('cancels', 'Cancels from outside that were stored', 'undo')
  const faults = counter('faults', 'Failures of the store, a record, a hook or the code around steps', 'source')
  const upstreamDown = new Gauge({
    name: 'unavez_upstream_down',
    help: '1 while a gateway claims no keys because its upstream is down',
    registers,
    ...SAME_IN_EVERY_WORKER,
  })
  const latency = new Histogram({
    name: 'unavez_store_call_seconds',
    help: 'Time that a store call took, with its wait for a batch',
    labelNames: ['call'],
    buckets: [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 4],
    registers,
  })

  const stepLabels = new StepLabels()
  addGauges(registry, keys, stepLabels)
  for (const source of ALERTED_FAULTS) faults.inc({ source }, 0)

  const count: Listener = (event) => {
    if (event.type === 'store-call') latency.observe({ call: event.call }, event.durationMs / 1000)
    else if (event.type === 'finished') outcomes.inc({ route: event.route, outcome: event.outcome })
    else if (event.type === 'unguarded') keyless.inc({ route: event.route })
    else if (event.type === 'limited') limited.inc({ limit: event.limit })
    else if (event.type === 'upstream') upstreamDown.set(Number(event.isDown))
    else if (event.type === 'contradiction') contradictions.inc()
    else if (event.type === 'signal') signals.inc({ route: event.route, receipt: event.receipt })
    else if (event.type === 'cancel') cancels.inc({ undo: `${event.undoes}` })
    else if (event.type === 'fault') faults.inc({ source: event.source })
    else if (event.type === 'verdict')
      verdicts.inc({ outcome: event.outcome, by: event.by === 'reconciler' ? event.by : 'operator' })
    else if (event.type === 'let-through') {
      letThrough.inc({ route: event.route, finding: event.finding })
      if (event.finding === 'noKey') keyless.inc({ route: event.route })
    } else if (event.type === 'step') {
      const { route, step, outcome } = event
      steps.inc({ route, step: stepLabels.labelOf(route, step, event), outcome })
    } else if (event.type === 'answered') {
      answers.inc({ route: event.route, answer: event.answer })
      if (event.answer === 'IDEMPOTENCY_KEY_REQUIRED') keyless.inc({ route: event.route })
    }
  }
  for (const source of watch) source.subscribe(count)
  return registry
}

/** Every `cluster` worker reads the same store and has the same upstream, so prom-client must not add their gauges up. */
const SAME_IN_EVERY_WORKER = { aggregator: 'max' } as const

function addGauges(registry: Registry, keys: Keys, stepLabels: StepLabels): void {
  const registers = [registry]
  // One count serves the gauges of one scrape. If the store is down there is no summary, and the counters still get out.
  let counting: Promise<Counts | undefined> | undefined

  function gauge(name: string, help: string, labelNames: string[], fill: Fill): void {
    new Gauge({
      name: `unavez_${name}`,
      help,
      labelNames,
      registers,
      ...SAME_IN_EVERY_WORKER,
      async collect() {
        counting ??= countKeys(keys, stepLabels)
          .catch(() => undefined)
          .finally(() => (counting = undefined))
        const summary = await counting
        this.reset()
        fill(this, summary)
      },
    })
  }

  gauge('unknown_keys', 'Keys held as unknown, in the whole store', [], (metric, summary) =>
    metric.set(summary?.unknown ?? Number.NaN),
  )
  gauge('oldest_unknown_key_age_seconds', 'Time since the claim of the oldest unknown key', [], (metric, summary) =>
    metric.set(seconds(summary?.oldestMs)),
  )
  gauge('paused_keys', 'Paused keys, by what resumes them', ['resumed_by'], (metric, summary) => {
    for (const by of RESUMERS) metric.set({ resumed_by: by }, summary?.paused[by].count ?? Number.NaN)
  })
  gauge(
    'oldest_paused_key_age_seconds',
    'Time since the claim of the oldest paused key',
    ['resumed_by'],
    (metric, summary) => {
      for (const by of RESUMERS) metric.set({ resumed_by: by }, seconds(summary?.paused[by].oldestMs))
    },
  )
  gauge('resume_delay_seconds', 'The longest that a defined operation has been due', [], (metric, summary) =>
    metric.set(seconds(summary?.overdueMs)),
  )
  gauge('waiting_keys', 'Keys that wait for a signal, a time or a batch', [], (metric, summary) =>
    metric.set(summary?.waiting ?? Number.NaN),
  )
  gauge('contradicted_keys', 'Keys with a contradiction that nobody has handled', [], (metric, summary) =>
    metric.set(summary?.contradicted ?? Number.NaN),
  )
  const byVersion = ['operation', 'version']
  gauge('operation_open_keys', 'Open keys of each version of a defined operation', byVersion, (metric, summary) => {
    for (const { name, version, open } of summary?.operations ?? []) metric.set({ operation: name, version }, open)
  })
  gauge(
    'operation_delay_seconds',
    'The longest that a key of this version has been due',
    byVersion,
    (metric, summary) => {
      for (const { name, version, overdueMs } of summary?.operations ?? [])
        metric.set({ operation: name, version }, seconds(overdueMs))
    },
  )
  gauge('held_keys', 'Unknown and paused keys, by cause', ['state', 'cause'], (metric, summary) => {
    for (const { state, cause, count } of summary?.causes ?? []) metric.set({ state, cause }, count)
  })
  gauge('steps_in_doubt', 'Keys that have this step in doubt', ['route', 'step'], (metric, summary) => {
    for (const { route, step, count } of summary?.stepsInDoubt ?? []) metric.set({ route, step }, count)
  })

  let probing: Promise<StoreHealth> | undefined

  function healthGauge(name: string, help: string, holds: (health: StoreHealth) => boolean): void {
    new Gauge({
      name: `unavez_${name}`,
      help,
      registers,
      ...SAME_IN_EVERY_WORKER,
      async collect() {
        probing ??= storeHealth(keys).finally(() => (probing = undefined))
        const health = await probing
        this.set(health === 'store-unavailable' ? Number.NaN : Number(holds(health)))
      },
    })
  }

  healthGauge(
    'store_stopped',
    '1 while the store serves nothing because it lost writes or its clock leapt',
    (health) => health !== 'ready' && health !== 'store-paused',
  )
  healthGauge('store_paused', '1 while the store is paused on purpose', (health) => health === 'store-paused')
}

type Fill = (metric: Gauge, summary: Counts | undefined) => void

function seconds(ms: number | undefined): number {
  return (ms ?? Number.NaN) / 1000
}
