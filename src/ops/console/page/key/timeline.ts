/** All that has happened to a key, in order: its steps, waits, signals and undos, among the lines of its history. */

import type { KeyDetail, StepJson, ValueJson } from '../../present.js'
import { type Child, h } from '../kit/dom.js'
import { countsOf, errorOf, idOf, timeOf, waitOf } from '../kit/words.js'
import { wordsFor } from './history.js'

interface Item {
  readonly at: string
  readonly element: HTMLElement
}

type Signal = KeyDetail['signals'][number]

export function timelineOf(key: KeyDetail): HTMLElement {
  const { history, claimedAt, signals } = key
  const earlier = key.earlierRuns.flatMap(({ operationId, steps }) =>
    steps.map((step) => stepItem(step, stateOf(step), operationId)),
  )
  const [undos, steps] = [key.steps.filter(isUndo), key.steps.filter((step) => !isUndo(step))]
  // A process reckons a step's time from its last sight of the store's clock, so only the steps' order is sure.
  let latest = ''
  const inTurn = (step: StepJson): Item => {
    if (step.startedAt > latest) latest = step.startedAt
    return { ...stepItem(step, fateOf(step, key)), at: latest }
  }
  const isFor = (signal: Signal, { kind, name }: StepJson): boolean => kind === 'signal' && name === signal.name
  // A key that got a new operation id has a history from before its claim, and that claim has an entry of its own.
  const isFirst = [...history, ...earlier].every(({ at }) => at >= claimedAt) && history[0]?.type !== 'marked-taken'
  // Items of one millisecond keep this order, in which a cause comes before its result.
  const items = [
    ...(isFirst ? [lineItem('', claimedAt, 'First request')] : []),
    ...earlier,
    ...steps.flatMap((step) => [inTurn(step), ...signals.filter((one) => isFor(one, step)).map(signalItem)]),
    ...signals.filter((one) => !steps.some((step) => isFor(one, step))).map(signalItem),
    ...history.map((entry) => lineItem(entry.type, entry.at, ...wordsFor(entry))),
    ...undos.map(inTurn),
  ].sort((one, other) => Date.parse(one.at) - Date.parse(other.at))
  return h('ol', { className: 'timeline', ariaLabel: 'Timeline' }, ...items.map(({ element }) => element))
}

/** "Done" would read as paid, on a step that was undone and on a wait that nobody answered. */
function fateOf(step: StepJson, { steps, signals, history }: KeyDetail): string {
  const { name, kind, state } = step
  if (state !== 'done') return stateOf(step)
  if (kind === 'step' && steps.some((one) => isUndo(one) && one.state === 'done' && titleOf(one) === name))
    return 'undone'
  const wasAnswered =
    signals.some((signal) => signal.name === name && signal.fate === 'taken') ||
    history.some((entry) => entry.type === 'verdict' && entry.step === name && entry.outcome === 'executed')
  return kind === 'signal' && !wasAnswered ? 'timed-out' : state
}

function stateOf(step: StepJson): string {
  return isWait(step) && step.state === 'no-effect' ? 'called-off' : step.state
}

function isWait({ kind }: StepJson): boolean {
  return kind !== 'step' && kind !== 'undo'
}

function isUndo({ kind }: StepJson): boolean {
  return kind === 'undo'
}

function lineItem(className: string, at: string, title: string, detail?: string, ...more: Child[]): Item {
  const words = [h('b', {}, title), detail && h('p', {}, detail)]
  return { at, element: h('li', { className }, ...words, ...more, h('small', {}, timeOf(at))) }
}

const FATES: Record<Signal['fate'], string> = {
  kept: 'It is kept until its wait.',
  taken: 'Its wait took it.',
  missed: 'No wait took it.',
  late: 'It came too late.',
  conflicting: 'An earlier one had another value, so it did not count.',
}

function signalItem({ name, at, fate, value }: Signal): Item {
  return lineItem(`signal ${fate}`, at, `Signal “${name}”`, FATES[fate], valueBox(name, value))
}

const KINDS: Record<StepJson['kind'], string> = {
  step: 'Step',
  undo: 'Undo',
  signal: 'Wait',
  sleep: 'Sleep',
  batch: 'Batch',
}

/** `run` is the operation id of an earlier run that the step was part of. */
function stepItem(step: StepJson & { readonly value?: ValueJson }, fate: string, run?: string): Item {
  const { name, kind, state, startedAt, endedAt, reference, counts, error } = step
  const title = h('b', {}, h('span', { className: 'soft' }, KINDS[kind]), ' ', h('bdi', {}, titleOf(step)))
  const fact = (label: string, id: string): HTMLElement =>
    h('p', { className: 'fact' }, h('small', {}, label), idOf(id))
  const element = h(
    'li',
    { className: `step ${fate}` },
    h('div', { className: 'row' }, title, h('span', { className: `badge ${fate}` }, fate.replace('-', ' '))),
    state === 'waiting' && kind !== 'batch' && step.wakesAt && h('p', {}, `It waits ${waitOf(step)}.`),
    counts && h('p', {}, countsOf(counts)),
    // No provider has seen the id of a wait.
    !isWait(step) && fact('Id', step.id),
    ...step.formerIds.map((id) => fact('Former id', id)),
    reference !== null && fact('Reference', reference),
    run !== undefined && fact('Earlier run', run),
    valueBox(name, step.value ?? null),
    error && h('p', {}, `It threw ${errorOf(error)}.`),
    h('small', {}, timeOf(startedAt), endedAt && timeOf(endedAt) !== timeOf(startedAt) && `, to ${timeOf(endedAt)}`),
  )
  return { at: startedAt, element }
}

function titleOf({ kind, name }: StepJson): string {
  return kind === 'undo' ? name.replace(/^undo /, '') : name
}

export function valueBox(name: string, value: ValueJson): Child {
  if (!value) return undefined
  if ('error' in value) return h('small', {}, `Its value is hidden. ${value.error}.`)
  return h('pre', { tabIndex: 0, ariaLabel: `Value of ${name}` }, value.text)
}
