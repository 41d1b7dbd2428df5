/** Shows the view that the address names, to whoever has a token. */

import { keyView } from './key/view.js'
import { type Operator, signedIn, token, useToken } from './kit/api.js'
import { dialogs } from './kit/dialog.js'
import { byId, errorBox, field, fill, h } from './kit/dom.js'
import { stopWatching, type View, watch } from './kit/live.js'
import { dropBriefNotices, dropNotices } from './kit/notices.js'
import { onShortcut } from './kit/shortcuts.js'
import { ListView } from './list/view.js'
import { reportView } from './report.js'

/** The address at which the token was refused. Its dialogs wait there, with their text, for a new token. */
let interruptedAt: string | undefined

function navigate(): void {
  stopWatching()
  dropBriefNotices()
  let place = new URLSearchParams(location.hash.slice(1))
  if (place.has('token')) {
    useToken(place.get('token'))
    place.delete('token')
    // The link that a restarted server prints has only the token.
    if (place.size === 0) place = new URLSearchParams(interruptedAt)
    history.replaceState(null, '', `#${place}`)
  }
  if (`${place}` !== interruptedAt) closeDialogs()
  if (token() === null) return askForToken('')

  const view = viewOf(place)
  const isReport = place.get('view') === 'report'
  byId('to-keys').ariaCurrent = isReport ? null : 'page'
  byId('to-report').ariaCurrent = isReport ? 'page' : null
  show(view.title, view.nodes)
  watch(view, { onOperator, onBadToken })
}

function closeDialogs(): void {
  interruptedAt = undefined
  for (const dialog of dialogs()) dialog.close()
}

function viewOf(place: URLSearchParams): View {
  if (place.get('view') === 'report') return reportView(place)
  const [tenant, key] = [place.get('tenant'), place.get('key')]
  return tenant && key ? keyView({ tenant, key }) : new ListView(place)
}

function show(title: string, nodes: readonly Node[]): void {
  document.title = `${title} · unavez console`
  byId('sections').hidden = byId('account').hidden = byId('notices').hidden = token() === null
  fill(byId('view'), ...nodes)
  scrollTo(0, 0)
  byId('view').querySelector<HTMLElement>('h1[tabindex], input')?.focus({ preventScroll: true })
}

function askForToken(problem: string): void {
  stopWatching()
  useToken(null)
  fill(byId('operator'))
  const form = signInForm(problem, (given) => {
    useToken(given)
    navigate()
  })
  show('Sign in', [form])
}

function onOperator({ name, readOnly }: Operator): void {
  fill(byId('operator'), name && h('bdi', {}, name), readOnly && h('span', { className: 'badge' }, 'read-only'))
  interruptedAt = undefined
  for (const dialog of dialogs()) dialog.bringBack()
}

function onBadToken(): void {
  const what = signedIn() ? 'Your token is no longer accepted.' : 'That token was not accepted.'
  const why = 'It may have been changed, and a server that is given none makes a new one at each start.'
  const kept = dialogs().length > 0 ? ' What you have typed is kept.' : ''
  interruptedAt = `${new URLSearchParams(location.hash.slice(1))}`
  for (const dialog of dialogs()) dialog.setAside()
  askForToken(`${what} ${why}${kept}`)
}

function signOut(): void {
  askForToken('')
  closeDialogs()
  dropNotices()
}

function signInForm(problem: string, onToken: (token: string) => void): HTMLElement {
  const token = h('input', { type: 'password', required: true, autocomplete: 'current-password' })
  const form = h(
    'form',
    { className: 'card stack narrow' },
    h('h1', {}, 'Sign in'),
    field('Admin token', token, 'Your own, or UNAVEZ_ADMIN_TOKEN, or the one that the server named when it started.'),
    errorBox(problem),
    h('button', { className: 'primary' }, 'Open the console'),
  )
  form.onsubmit = (event) => {
    event.preventDefault()
    onToken(token.value)
  }
  return form
}

// The list finds its own place again, once its rows are there.
history.scrollRestoration = 'manual'
byId('sign-out').onclick = signOut
addEventListener('hashchange', navigate)
addEventListener('keydown', onShortcut)
navigate()
