import { createHmac } from 'node:crypto'
import { text } from 'node:stream/consumers'
import { post, serve } from './http.js'

export const WEBHOOK_SECRET = 'whsec_for_the_mock'

const refusal = (status, type = 'invalid_request_error', more = {}) => ({ status, body: { error: { type, ...more } } })

/**
 * PaymentIntents as API v1 keeps them: once a call has begun, its answer is stored under its key, even a 500.
 * Each request takes the next of `troubles`: `lost` cuts the connection after the effect, `crash` stores a 500 with no
 * effect, `proxy` is a 502 from something in between, and a number is a refusal that comes before the key is looked at.
 */
export async function startStripe() {
  const mock = { troubles: [], requests: [], effects: [], intents: [], declinesCapture: false, beforeAnswer() {} }
  const answers = new Map()

  function execute(path, form) {
    const [, , , id, action = 'create'] = path.split('/')
    mock.effects.push(action)
    if (id) {
      if (mock.declinesCapture) return refusal(402, 'card_error', { payment_intent: { id } })
      const status = action === 'cancel' ? 'canceled' : 'succeeded'
      const intent = mock.intents.find((one) => one.id === id)
      return { status: 200, body: Object.assign(intent, { status }) }
    }
    const made = `pi_${mock.intents.length + 1}`
    const intent = { id: made, client_secret: `${made}_secret`, metadata: { step: form.get('metadata[step]') } }
    mock.intents.push(intent)
    const isDeclined = form.get('payment_method') === 'pm_card_chargeDeclined'
    return isDeclined ? refusal(402, 'card_error', { payment_intent: intent }) : { status: 200, body: intent }
  }

  function answerTo(key, path, body, trouble) {
    if (typeof trouble === 'number') return refusal(trouble)
    const earlier = answers.get(key)
    if (earlier) return earlier.request === path + body ? earlier : refusal(400, 'idempotency_error')
    const answer = trouble === 'crash' ? refusal(500, 'api_error') : execute(path, new URLSearchParams(body))
    answers.set(key, { ...answer, request: path + body })
    return answer
  }

  const { server } = await serve(async (req, res) => {
    const [key, trouble] = [req.headers['idempotency-key'], mock.troubles.shift()]
    mock.requests.push(key)
    if (trouble === 'proxy')
      return res.writeHead(502, { 'stripe-should-retry': 'false' }).end('{"message":"Bad gateway"}')
    const { status, body } = answerTo(key, req.url, await text(req), trouble)
    await mock.beforeAnswer()
    if (trouble === 'lost') return res.destroy()
    res.writeHead(status, status === 500 ? { 'stripe-should-retry': 'false' } : {}).end(JSON.stringify(body))
  })

  /** Sends an event about the latest PaymentIntent, signed as Stripe does. */
  async function sendEvent(url, type, { secret = WEBHOOK_SECRET, object = mock.intents.at(-1) } = {}) {
    const body = JSON.stringify({ object: 'event', type: `payment_intent.${type}`, data: { object } }, null, 2)
    const time = Math.floor(Date.now() / 1000)
    const signature = createHmac('sha256', secret).update(`${time}.${body}`).digest('hex')
    return (await post(url, undefined, body, { 'stripe-signature': `t=${time},v1=${signature}` })).status
  }

  return Object.assign(mock, { port: server.address().port, sendEvent })
}
