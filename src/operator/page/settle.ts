/** The card that asks for a verdict, and the dialogs that take one. */
import type { KeyJson } from '../present.js'
import { ApiError, post } from './api.js'
import { ask } from './dialogs.js'
import { card, field, h } from './dom.js'
import { timeOf } from './words.js'

export function settleCard(key: KeyJson, refresh: () => void): HTMLElement | undefined {
  const button = (text: string, className: string, open: typeof askExecuted): HTMLElement =>
    h('button', { type: 'button', className, onclick: () => open(key, refresh) }, text)
  const offer = (title: string, advice: (string | Node)[], ...buttons: HTMLElement[]): HTMLElement =>
    card(title, h('p', { className: 'prose' }, ...advice), h('div', { className: 'row' }, ...buttons))
  const eitherWay = [
    button('It was executed…', 'primary', askExecuted),
    button('It was not executed…', '', askNotExecuted),
  ]

  const step = key.steps.find(({ state }) => state === 'in-doubt')
  if (step) {
    const id = h('code', { className: 'id' }, step.id)
    const advice = ['Ask the provider about this step’s id, not the operation’s, then record what it says.', id]
    return offer(`Settle the step “${step.name}”`, advice, ...eitherWay)
  }
  if (key.verdictOn === 'result') {
    const advice = ['The work was executed, but its result was not stored. Give one that retries can get.']
    return offer('Supply the result', advice, button('Supply the result…', 'primary', askExecuted))
  }
  if (key.verdictOn !== 'key') return undefined
  if (key.cause === 'keeps-failing') {
    return offer(
      'Resume this operation',
      ['Mend what makes it fail, then let it try again. If you have finished its work some other way, complete it.'],
      button('Try again…', 'primary', askTryAgain),
      button('Complete it…', '', askExecuted),
    )
  }
  const ids = key.steps.length > 0 ? 'each step’s id' : 'the operation id'
  return offer('Settle this key', [`Ask the provider about ${ids}, then record what it says.`], ...eitherWay)
}

/** The fields in which a person types a result, and the part of the verdict that they give. */
interface ResultForm {
  readonly fields: readonly Node[]
  read(): object
}

function askExecuted(key: KeyJson, refresh: () => void): void {
  const isStep = key.verdictOn === 'step'
  const form = isStep || key.kind === 'once' ? valueForm(isStep ? 'step' : 'work') : responseForm()
  const leftOut = key.steps.length > 0 || key.resumedBy === 'background' ? ' Steps that have not run never will.' : ''
  const consequence = isStep
    ? `The step is finished with the value below, and will not run again. ${howItGoesOn(key)}`
    : `The key is completed. Every retry will get the answer below, and the work will not run again.${leftOut}`
  ask(key, refresh, {
    title: `Settle ${subjectOf(key)}as executed`,
    consequence: `${consequence} This cannot be undone.`,
    fields: form.fields,
    confirm: 'Settle as executed',
    dangerous: false,
    done: `Settled ${subjectOf(key)}as executed.`,
    send: (signed) => sendVerdict(key, signed, { outcome: 'executed', ...form.read() }),
  })
}

function valueForm(source: 'step' | 'work'): ResultForm {
  const value = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  const nothing = h('input', { type: 'checkbox' })
  nothing.onchange = () => {
    value.disabled = nothing.checked
  }
  return {
    fields: [
      field(
        'Value',
        value,
        `What the ${source} would have returned, as JSON, with every member that later code reads.`,
      ),
      h('label', { className: 'check' }, nothing, `This ${source} returns nothing.`),
    ],
    read: () => (nothing.checked ? { response: { status: 204 } } : { value: value.value }),
  }
}

function responseForm(): ResultForm {
  const status = h('input', { type: 'number', min: '200', max: '599', value: '201', required: true })
  const body = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: true })
  // An empty body would be replayed for good, so it must be meant.
  status.oninput = () => {
    body.required = status.valueAsNumber !== 204
  }
  return {
    fields: [
      field('Status', status),
      field('Response body', body, 'What the caller should have got, as JSON or text.'),
    ],
    read: () => ({ response: { status: status.valueAsNumber, body: body.value } }),
  }
}

function askNotExecuted(key: KeyJson, refresh: () => void): void {
  const force = h('input', { type: 'checkbox' })
  const forcing = h(
    'div',
    { hidden: true },
    h('label', { className: 'check' }, force, 'Force it. I am sure that this attempt did not pay and never can.'),
  )
  ask(key, refresh, {
    title: `Settle ${subjectOf(key)}as not executed`,
    ...freeingOf(key),
    fields: [forcing],
    dangerous: true,
    done: `Settled ${subjectOf(key)}as not executed.`,
    // The store's clock decides whether it is too early, so forcing is offered only once it has said so.
    send: (signed) =>
      sendVerdict(key, signed, { outcome: 'not-executed', force: force.checked }).catch((error) => {
        if (error instanceof ApiError && ['too-early', 'contradicted'].includes(error.code)) forcing.hidden = false
        if (error.code !== 'too-early' || !key.graceEndsAt) throw error
        throw new Error(
          `Too early. The request may still be under way until ${timeOf(key.graceEndsAt)}. Wait, or force it.`,
        )
      }),
  })
}

/** What "not executed" does to this key. */
function freeingOf(key: KeyJson): { consequence: string; confirm: string } {
  const risk = 'If the first attempt did move money, it may be paid twice.'
  if (key.verdictOn === 'step') {
    const consequence = `The step will run again, with the same id. ${howItGoesOn(key)} ${risk}`
    return { consequence, confirm: 'Free the step' }
  }
  if (key.steps.length > 0 || key.resumedBy === 'background') {
    return { consequence: `Finished steps will not run again. ${howItGoesOn(key)} ${risk}`, confirm: 'Let it resume' }
  }
  const consequence = `The key is freed. The next retry will run the work again, with the same operation id. ${risk}`
  return { consequence, confirm: 'Free the key' }
}

function askTryAgain(key: KeyJson, refresh: () => void): void {
  ask(key, refresh, {
    title: 'Try again',
    consequence: `Finished steps will not run again. ${howItGoesOn(key)} Its history will say “not executed”.`,
    fields: [],
    confirm: 'Try again',
    dangerous: false,
    done: 'It will be tried again.',
    send: (signed) => sendVerdict(key, signed, { outcome: 'not-executed' }),
  })
}

function sendVerdict({ attemptId, stepInDoubt }: KeyJson, signed: object, verdict: object): Promise<unknown> {
  return post('resolve', { ...signed, attemptId, step: stepInDoubt, ...verdict })
}

function subjectOf({ stepInDoubt }: KeyJson): string {
  return stepInDoubt === null ? '' : `the step “${stepInDoubt}” `
}

function howItGoesOn({ resumedBy }: KeyJson): string {
  return resumedBy === 'background'
    ? 'The key is paused, and its operation goes on in the background.'
    : 'The key is paused, and goes on when its caller retries.'
}
