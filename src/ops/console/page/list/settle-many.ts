/**
 * One verdict on a selection: its bar, then a dialog with the verdict, a preview and each key's result. The keys are
 * sent a batch at a time, so that it can show its progress and be stopped.
 */

import type { KeyJson } from '../../present.js'
import { ApiError, mayChange, post } from '../kit/api.js'
import { announce, Dialog, type Form, responseForm, signatureForm, valueForm } from '../kit/dialog.js'
import { button, type Child, checkField, fill, h, setText } from '../kit/dom.js'
import { refreshNow } from '../kit/live.js'
import { causeOf, countOf, HOW_TO_FIND_OBSERVED, linkTo } from '../kit/words.js'
import { describe, exactQueriesOf, type Filter, findEach, queryOf } from './filter.js'
import type { Selection } from './table.js'

interface Listing {
  readonly filter: Filter
  /** More keys may match than are shown. */
  readonly hasMore: boolean
}

export function isSelectable({ state }: KeyJson): boolean {
  return state === 'unknown' && mayChange()
}

export function selectionBar(selection: Selection, listing: () => Listing): { element: HTMLElement; draw(): void } {
  const count = h('b', { role: 'status' })
  const all = button('Select all that match', 'quiet link', () => selection.takeAllMatching())
  const settle = (text: string, className: string, outcome: 'executed' | 'not-executed'): HTMLElement =>
    button(text, className, () => new ManyDialog(outcome, selection, listing().filter).open())
  const element = h(
    'section',
    { className: 'card row selection', ariaLabel: 'Selection', hidden: true },
    h(
      'div',
      { className: 'row' },
      count,
      all,
      button('Clear', 'quiet link', () => selection.clear()),
    ),
    h(
      'div',
      { className: 'row actions' },
      settle('Executed…', 'primary', 'executed'),
      settle('Not executed…', '', 'not-executed'),
    ),
  )
  function draw(): void {
    const { keys, isAllMatching } = selection
    element.hidden = keys.length === 0
    all.hidden = isAllMatching || !listing().hasMore
    setText(count, isAllMatching ? 'All unknown keys that match' : countOf(keys.length, 'key'))
  }
  return { element, draw }
}

type Outcome = 'executed' | 'not-executed'

const CONSEQUENCES: Record<Outcome, string> = {
  executed:
    'Each key is completed, and its retries get this same answer. The work will not run again. This cannot be undone.',
  'not-executed':
    'Each key is freed, and its next retry runs the work again. Any that did move money may be paid twice.',
}

class ManyDialog {
  private readonly dialog: Dialog
  private readonly words: string
  /** Undefined for all that match the filter. */
  private readonly chosen: readonly KeyJson[] | undefined
  private readonly takesValue: boolean
  private readonly progress = h('div', { className: 'stack' })

  constructor(
    private readonly outcome: Outcome,
    private readonly selection: Selection,
    private readonly filter: Filter,
  ) {
    const { keys, isAllMatching } = selection
    this.words = outcome.replace('-', ' ')
    this.chosen = isAllMatching ? undefined : keys
    this.takesValue = keys.every(({ kind }) => kind === 'once')
    const subject = isAllMatching ? `All unknown keys${describe(filter)}` : `${countOf(keys.length, 'key')} selected`
    this.dialog = new Dialog(`Settle as ${this.words}`, h('p', { className: 'soft' }, subject))
  }

  open(): void {
    const forms: Form[] = [signatureForm()]
    if (this.outcome === 'executed') {
      forms.push(this.takesValue ? valueForm('work') : responseForm('What each caller should have got.'))
    }
    this.dialog.offer('Preview', false)
    // The filter goes by the first claim, so the server must hold back the keys that ran again after the period.
    const basis = { outcome: this.outcome, until: this.filter.until || undefined }
    this.dialog.onConfirm = () => this.preview(Object.assign({ ...basis }, ...forms.map((form) => form.read())))
    this.dialog.show(this.consequence(), ...forms.flatMap(({ fields }) => fields), this.progress)
  }

  private async preview(verdict: object): Promise<void> {
    const { signal } = this.dialog.closing
    try {
      fill(this.progress, h('p', { className: 'soft' }, 'Finding the keys…'))
      const keys = this.chosen ?? (await unknownKeysMatching(this.filter, signal))
      // The body of a response would be handed to the code as its value, though nobody meant it as one.
      const fits = ({ kind }: KeyJson): boolean => this.outcome !== 'executed' || (kind === 'once') === this.takesValue
      const fitting = keys.filter(fits)
      const advance = this.startProgress('Checked', fitting.length)
      const { results, error } = await sendInBatches(fitting, { ...verdict, dryRun: true }, signal, advance)
      if (error) throw error
      if (signal.aborted) return
      const others = keys.filter((key) => !fits(key)).map((key) => resultOf(key, 'refused', 'another-kind'))
      this.showPreview([...results, ...others], verdict)
    } finally {
      fill(this.progress)
    }
  }

  private showPreview(results: readonly KeyResult[], verdict: object): void {
    const { dialog } = this
    const isAnyEarly = results.some(({ code }) => code === 'too-early')
    const observed = results.filter(({ key }) => key.observed).length
    const force = h('input', { type: 'checkbox' })
    const isToSend = (preview: KeyResult): boolean =>
      preview.result === 'settled' || (force.checked && preview.code === 'too-early')
    const offer = (): void => {
      const count = results.filter(isToSend).length
      const verb = this.outcome === 'executed' ? 'Settle' : 'Free'
      dialog.offer(`${verb} ${countOf(count, 'key')}`, this.outcome === 'not-executed')
      dialog.confirm.hidden = count === 0
    }
    force.onchange = offer
    offer()
    dialog.onConfirm = () => this.send(results, isToSend, force.checked ? { ...verdict, force: true } : verdict)
    const sure = 'Force those in the grace period too. I am sure that none has paid or ever can.'
    // A second Enter on “Preview” must not pass for the confirmation.
    dialog.cancel.focus()
    dialog.show(
      h(
        'p',
        { role: 'status' },
        results.length > 0 ? 'Nothing has been changed yet.' : 'No unknown key matches any more.',
      ),
      this.consequence(),
      observed > 0 &&
        h(
          'p',
          { className: 'callout bad' },
          `${countOf(observed, 'key')} ran in observe mode. ${HOW_TO_FIND_OBSERVED}`,
        ),
      resultsOf(results, true),
      isAnyEarly && checkField(force, sure),
    )
  }

  /** Sends those of `earlier` that `isToSend`. The others keep the results that they have. */
  private async send(
    earlier: readonly KeyResult[],
    isToSend: (result: KeyResult) => boolean,
    verdict: object,
  ): Promise<void> {
    const { dialog } = this
    const keys = earlier.filter(isToSend).map(({ key }) => key)
    const stop = new AbortController()
    const signal = AbortSignal.any([stop.signal, dialog.closing.signal])
    const advance = this.startProgress('Sent', keys.length)
    dialog.show(this.progress)
    const { results, error } = await dialog.saving(
      () => sendInBatches(keys, verdict, signal, advance),
      () => stop.abort(),
    )
    dialog.showProblem(error?.message ?? '')
    this.showResults([...earlier.filter((result) => !isToSend(result)), ...results], verdict)
  }

  private showResults(results: readonly KeyResult[], verdict: object): void {
    const { dialog } = this
    const isUnsent = ({ result }: KeyResult): boolean => result === 'failed' || result === 'not-sent'
    const [done, unsent] = [results.filter(isDone).length, results.filter(isUnsent).length]
    const total = `${done.toLocaleString()} of ${countOf(results.length, 'key')} settled as ${this.words}.`
    this.selection.clear()
    refreshNow()
    if (!dialog.isOpen) {
      const doubt = results.some(({ result }) => result === 'failed') && ' More may have been.'
      return announce(unsent > 0 ? 'bad' : 'lasting', total, doubt, unsent > 0 && ' It was stopped before its end.')
    }
    dialog.offerNothing()
    if (unsent > 0) dialog.offer(`Send the other ${unsent.toLocaleString()}`, false)
    dialog.onConfirm = () => this.send(results, isUnsent, verdict)
    dialog.show(h('p', { role: 'status' }, h('b', {}, total)), resultsOf(results, false))
  }

  private consequence(): Child {
    return h('p', { className: this.outcome === 'executed' ? 'callout plain' : 'callout' }, CONSEQUENCES[this.outcome])
  }

  /** Gives the function that moves the bar on. */
  private startProgress(verb: string, total: number): (count: number) => void {
    const bar = h('progress', { max: Math.max(1, total), value: 0, ariaLabel: 'Progress' })
    const text = h('p', { className: 'soft' })
    const advance = (count: number): void => {
      bar.value += count
      setText(text, `${verb} ${bar.value.toLocaleString()} of ${total.toLocaleString()}…`)
    }
    advance(0)
    fill(this.progress, text, bar)
    this.progress.scrollIntoView({ block: 'nearest' })
    return advance
  }
}

interface KeyResult {
  readonly key: KeyJson
  /** In a preview, `settled` means that it would be. `failed` may or may not have been saved. */
  readonly result: 'settled' | 'already' | 'refused' | 'failed' | 'not-sent'
  readonly code: string | null
  readonly message: string | null
}

const BATCH_SIZE = 100
/** The page holds each of them, to show its result. */
const MOST_KEYS = 50_000

async function unknownKeysMatching(filter: Filter, signal: AbortSignal): Promise<KeyJson[]> {
  const queries = [...exactQueriesOf(filter), queryOf(filter)].map((query) => ({ ...query, state: 'unknown' }))
  const { keys, isWhole } = await findEach(queries, MOST_KEYS, signal)
  if (isWhole) return [...keys]
  throw new Error(
    `More than ${MOST_KEYS.toLocaleString()} keys match. Narrow the filter, or use “unavez keys resolve”.`,
  )
}

/** It stops at `signal`, or when a batch gets no answer. The keys after that are `not-sent`. */
async function sendInBatches(
  keys: readonly KeyJson[],
  verdict: object,
  signal: AbortSignal,
  onBatch: (size: number) => void,
): Promise<{ results: KeyResult[]; error?: ApiError }> {
  const results: KeyResult[] = []
  const rest = (): KeyResult[] => keys.slice(results.length).map((key) => resultOf(key, 'not-sent'))
  while (results.length < keys.length && !signal.aborted) {
    const batch = keys.slice(results.length, results.length + BATCH_SIZE)
    // No step is named, so a key with a step in doubt is refused: the provider knows that step by an id of its own.
    const named = batch.map(({ tenant, key, attemptId }) => ({ tenant, key, attemptId }))
    try {
      const reply = await post<{ results: KeyResult[] }>('resolve-many', { ...verdict, keys: named })
      results.push(...reply.results.map((result, index) => ({ ...result, key: batch[index] as KeyJson })))
    } catch (error) {
      if (!(error instanceof ApiError)) throw error
      if (error.leavesDoubt) results.push(...batch.map((key) => resultOf(key, 'failed')))
      return { results: [...results, ...rest()], error }
    }
    onBatch(batch.length)
  }
  return { results: [...results, ...rest()] }
}

function resultOf(key: KeyJson, result: KeyResult['result'], code: string | null = null): KeyResult {
  return { key, result, code, message: null }
}

const REFUSALS: Readonly<Record<string, string>> = {
  'too-early': 'the grace period has not ended, so the request may still be under way.',
  contradicted: 'a late result reported an effect. Settle each on its own page.',
  'another-step': 'a step is in doubt, which has an id of its own. Settle each on its own page.',
  'another-attempt': 'there has been another attempt since you looked.',
  'another-kind': 'keys of routes take a response, and keys of “once” a value. Settle the two kinds apart.',
  'unknown-again':
    'it was freed before, or ran again after the period. Ask the provider anew, and settle each on its own page.',
  'not-unknown': 'no longer unknown.',
  'not-found': 'no longer in the store.',
}

const ORDER: readonly KeyResult['result'][] = ['settled', 'already', 'failed', 'not-sent', 'refused']

/** A group this small is shown open. */
const FEW = 5

function isDone({ result }: KeyResult): boolean {
  return result === 'settled' || result === 'already'
}

function resultsOf(results: readonly KeyResult[], isPreview: boolean): HTMLElement {
  const groups = new Map<string, KeyResult[]>()
  for (const result of results.toSorted((a, b) => ORDER.indexOf(a.result) - ORDER.indexOf(b.result))) {
    const words = wordsFor(result, isPreview)
    if (!groups.has(words)) groups.set(words, [])
    groups.get(words)?.push(result)
  }
  return h('div', { className: 'stack results' }, ...[...groups].map(([words, group]) => groupOf(words, group)))
}

function wordsFor({ result, code, message }: KeyResult, isPreview: boolean): string {
  switch (result) {
    case 'settled':
      return isPreview ? 'will be settled.' : 'settled.'
    case 'already':
      return 'had this verdict already.'
    case 'refused':
      return `${isPreview ? 'will be left' : 'left'}: ${REFUSALS[code ?? ''] ?? message}`
    case 'failed':
      return isPreview
        ? 'will be left: the store failed.'
        : 'may or may not have been settled. It is safe to send again.'
    case 'not-sent':
      return 'not sent.'
  }
}

function groupOf(words: string, group: readonly KeyResult[]): HTMLElement {
  const list = h('ul')
  const summary = h('summary', {}, h('b', {}, countOf(group.length, 'key')), ` ${words}`)
  const details = h('details', { className: group.every(isDone) ? '' : 'left' }, summary, list)
  // Thousands of lines are made only for somebody who asks to see them.
  details.ontoggle = () => {
    fill(list)
    if (details.open) for (const result of group) list.append(lineOf(result))
  }
  details.open = group.length <= FEW
  return details
}

function lineOf({ key }: KeyResult): HTMLElement {
  // The key opens in another tab, which gets this one's token, so that the results stay.
  const link = Object.assign(linkTo(key), { target: '_blank', rel: 'opener' })
  const facts = [key.tenant, key.request ?? key.route, key.cause && causeOf(key.cause)].filter(Boolean).join(' · ')
  return h('li', {}, link, h('small', {}, facts))
}
