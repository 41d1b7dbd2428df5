import type { Cause } from '../../../../model/record.js'
import type { KeyJson, StepJson } from '../../present.js'
import { type KeyName, paramsOf } from './api.js'
import { h } from './dom.js'

const CAUSES: Record<string, string> = {
  'lease-lapsed': 'The server stopped mid-way',
  timeout: 'Timed out',
  throw: 'The handler threw',
  'connection-lost': 'The connection broke',
  declared: 'The service could not tell',
  'hook-failed': 'The classify hook failed',
  contradiction: 'A late result reported an effect',
  duplicate: 'A duplicate ran in observe mode',
  'value-not-stored': 'A step’s value was not stored',
  'steps-changed': 'The code has changed',
  'keeps-failing': 'It keeps failing',
  verdict: 'A verdict was given',
  'lost-writes': 'The store lost writes',
  queued: 'Waiting for its turn',
  'not-cancellable': 'Cancelled past its point of no return',
} satisfies Record<Exclude<Cause, `status-${number}`>, string>

export const HOW_TO_FIND_OBSERVED =
  'Look for the payment by its labels and its times: “not found” by id proves nothing.'

type ErrorKind = NonNullable<KeyJson['error']>

/** A call that times out throws, but whoever is on call must look for a slow provider, and not for a bug. */
export function causeOf(cause: string, error?: ErrorKind | null): string {
  if (cause === 'throw' && error && /timed?out/i.test(errorOf(error))) return 'A call timed out'
  return CAUSES[cause] ?? cause.replace('status-', 'Answered ')
}

export function errorOf({ name, code }: ErrorKind): string {
  return code ? `${name} (${code})` : name
}

export function ageOf(ms: number): string {
  const minutes = Math.floor(ms / 60_000)
  if (minutes < 1) return `${Math.max(0, Math.floor(ms / 1000))} s`
  if (minutes < 60) return `${minutes} min`
  if (minutes < 1440) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`
  return `${Math.floor(minutes / 1440)} d ${Math.floor(minutes / 60) % 24} h`
}

export function timeOf(iso: string): string {
  return new Date(iso).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'long' })
}

/** "1 key", "1,200 keys". */
export function countOf(count: number, noun: string): string {
  return `${count.toLocaleString()} ${noun}${count === 1 ? '' : 's'}`
}

export function versionOf({ name, version }: NonNullable<KeyJson['definition']>): string {
  return `${name}, version ${version}`
}

/** What follows "It waits". */
export function waitOf(wait: StepJson | undefined): string {
  if (!wait) return 'for its turn'
  if (wait.kind === 'batch') return `for the items of “${wait.name}”`
  const until = wait.wakesAt ? `until ${timeOf(wait.wakesAt)}` : ''
  return wait.kind === 'sleep' ? until : `for the signal “${wait.name}” ${until}`
}

/** "150 items: 148 completed, 2 unknown". */
export function countsOf(counts: NonNullable<StepJson['counts']>): string {
  const parts = Object.entries(counts).filter(([, count]) => count > 0)
  const total = parts.reduce((sum, [, count]) => sum + count, 0)
  const states = parts.map(([state, count]) => `${count.toLocaleString()} ${state}`)
  return total === 0 ? 'No items' : `${countOf(total, 'item')}: ${states.join(', ')}`
}

/** One click selects it whole. */
export function idOf(id: string): HTMLElement {
  return h('code', { className: 'id' }, id)
}

/** A key that may have been paid twice never looks well, whatever its state. */
export function badgesOf({ state, contradicted }: KeyJson): HTMLElement[] {
  if (!contradicted) return [h('span', { className: `badge ${state}` }, state)]
  return [h('span', { className: 'badge contradicted' }, 'contradicted'), h('span', { className: 'badge' }, state)]
}

export function linkTo({ tenant, key }: KeyName): HTMLAnchorElement {
  return h('a', { href: `#${paramsOf({ tenant, key })}` }, h('code', {}, key))
}

/** `bdi` keeps a value's right-to-left marks from reordering its neighbours. */
export function chipsOf(labels: KeyJson['labels']): HTMLElement {
  const chips = Object.entries(labels).map(([name, value]) =>
    h('span', { className: 'chip' }, h('bdi', { className: 'soft' }, name), ' ', h('bdi', {}, value)),
  )
  return h(
    'div',
    { className: 'chips' },
    ...(chips.length > 0 ? chips : [h('span', { className: 'soft' }, 'No labels')]),
  )
}
