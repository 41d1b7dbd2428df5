import type { KeyJson } from '../present.js'
import { ApiError, post } from './api.js'
import { announce, errorBox, field, h } from './dom.js'
import { chipsOf, timeOf } from './words.js'

interface Question {
  readonly title: string
  /** What will follow, in plain words. */
  readonly consequence: string
  readonly fields: readonly Node[]
  readonly confirm: string
  readonly dangerous: boolean
  readonly done: string
  send(signed: object): Promise<unknown>
}

export function askExecuted(key: KeyJson, refresh: () => void): void {
  const isOnce = key.kind === 'once'
  const status = h('input', { type: 'number', min: '200', max: '599', value: isOnce ? '200' : '201', required: true })
  const body = h('textarea', { className: 'code', rows: 4, spellcheck: false, required: !isOnce })
  // An empty body would be replayed for good, so it must be meant.
  status.oninput = () => {
    body.required = status.valueAsNumber !== 204
  }
  const response = (): object => {
    // Work that returns nothing has no value to type.
    if (isOnce && body.value.trim() === '') return { status: status.valueAsNumber }
    return { status: status.valueAsNumber, body: body.value }
  }
  ask(key, refresh, {
    title: 'Settle as executed',
    consequence:
      'The key is completed. Every retry will get the answer below, and the work will not run again. This cannot be undone.',
    fields: isOnce
      ? [field('Value', body, 'What the work would have returned, as JSON.')]
      : [field('Status', status), field('Response body', body, 'What the caller should have got, as JSON or text.')],
    confirm: 'Settle as executed',
    dangerous: false,
    done: 'Settled as executed.',
    send: (signed) =>
      post('resolve', {
        ...signed,
        attemptId: key.attemptId,
        outcome: 'executed',
        response: response(),
      }),
  })
}

export function askNotExecuted(key: KeyJson, refresh: () => void): void {
  const force = h('input', { type: 'checkbox' })
  const forcing = h(
    'div',
    { hidden: true },
    h('label', { className: 'check' }, force, 'Force it. I am sure that this attempt did not pay and never can.'),
  )
  ask(key, refresh, {
    title: 'Settle as not executed',
    consequence:
      'The key is freed. The next retry will run the work again, with the same operation id. If the first attempt did move money, it may be paid twice.',
    fields: [forcing],
    confirm: 'Free the key',
    dangerous: true,
    done: 'Settled as not executed.',
    // The store's clock decides whether it is too early, so forcing is offered only once it has said so.
    send: (signed) =>
      post('resolve', { ...signed, attemptId: key.attemptId, outcome: 'not-executed', force: force.checked }).catch(
        (error) => {
          if (error instanceof ApiError && ['too-early', 'contradicted'].includes(error.code)) forcing.hidden = false
          if (error.code !== 'too-early' || !key.graceEndsAt) throw error
          throw new Error(
            `Too early. The request may still be under way until ${timeOf(key.graceEndsAt)}. Wait, or force it.`,
          )
        },
      ),
  })
}

export function askErase(key: KeyJson, refresh: () => void): void {
  ask(key, refresh, {
    title: 'Erase the response and labels',
    consequence: `They are removed for good. The key stays ${key.state}${key.state === 'released' ? '' : ', so a retry still runs nothing'}.`,
    fields: [],
    confirm: 'Erase',
    dangerous: true,
    done: 'Erased.',
    send: (signed) => post('erase', signed),
  })
}

function ask(key: KeyJson, refresh: () => void, question: Question): void {
  const reason = h('textarea', { rows: 2, required: true, maxLength: 1000 })
  const by = h('input', {
    required: true,
    maxLength: 200,
    value: localStorage.getItem('unavez-by') ?? '',
    autocomplete: 'name',
  })
  const problem = errorBox()
  const confirm = h('button', { className: question.dangerous ? 'danger' : 'primary' }, question.confirm)
  const cancel = h('button', { type: 'button' }, 'Cancel')
  const form = h(
    'form',
    { className: 'stack' },
    h('h2', {}, question.title),
    chipsOf(key.labels),
    h('p', { className: question.dangerous ? 'callout' : 'callout plain' }, question.consequence),
    field('Reason', reason, 'What you checked, and where. It stays in the key’s history.'),
    field('Your name', by),
    ...question.fields,
    problem,
    h('div', { className: 'row' }, cancel, confirm),
  )
  const dialog = h('dialog', { ariaLabel: question.title }, form)
  cancel.onclick = () => dialog.close()
  dialog.onclose = () => {
    dialog.remove()
    // Somebody else may have settled the key.
    if (problem.textContent) refresh()
  }
  form.onsubmit = async (event) => {
    event.preventDefault()
    confirm.disabled = true
    problem.textContent = ''
    localStorage.setItem('unavez-by', by.value)
    try {
      await question.send({ tenant: key.tenant, key: key.key, by: by.value, reason: reason.value })
      dialog.close()
      announce(question.done)
      refresh()
    } catch (error) {
      problem.textContent = (error as Error).message
      confirm.disabled = false
      confirm.focus()
    }
  }
  document.body.append(dialog)
  dialog.showModal()
}
